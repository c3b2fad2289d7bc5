"""Made-up steps for a `StepLog`."""

EVEN, COLLAPSED = [25] * 8, [99, 98, 0, 1, 0, 2, 0, 0]


def log_steps(log, loads):
    for step, load_now in enumerate(loads, start=1):
        record = {"step": step, "loss": 1 / step, "tokens": 100, "dropped": 0.5}
        log.write(record | {"tokens_per_expert": [EVEN, load_now]})
