"""Triton's interpreter spends most of its time on things that change no result."""

import dataclasses


def speed_up():
    from triton.runtime import interpreter

    _describe_each_type_once()

    # It works out whether each integer operation overflows, but asserts that only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a helper, though a patch lasts for the launch.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _describe_each_type_once():
    """For every operation it builds and checks the same few descriptions of types again."""
    from triton.language import core
    from triton.runtime import interpreter

    build_block, build_tensor = core.block_type.__init__, core.tensor.__init__
    find_numpy_type, blocks, tensors, numpy_types = interpreter._get_np_dtype, {}, {}, {}

    def block(self, element_ty, shape):
        sizes = [size.value if type(size) is core.constexpr else size for size in shape]
        if (key := (element_ty.name, type(shape), *sizes, *map(type, sizes))) not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(first := object.__new__(core.tensor), None, type)
            tensors[type.name] = vars(first)
        vars(self).update(tensors[type.name], handle=handle, type=type)

    def numpy_type(of):
        if of.name not in numpy_types:
            numpy_types[of.name] = find_numpy_type(of)
        return numpy_types[of.name]

    core.block_type.__init__, core.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_type
