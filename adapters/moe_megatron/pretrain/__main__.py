from moe_megatron import compat

if __name__ == "__main__":
    compat.install()

    from moe_megatron.pretrain.loop import main

    main()
