import re

from moe_layers.monitoring.step_log import StepLog
from support.step_logs import COLLAPSED, EVEN, log_steps


def test_collapse_is_told_once_until_it_has_passed(capsys):
    log_steps(StepLog(None), [EVEN] * 30 + [COLLAPSED] * 70 + [EVEN] * 20 + [COLLAPSED] * 20)
    told = re.findall(r"MoE layer (\d): .* up to (\d+), (\d) of 8", capsys.readouterr().err)
    assert told == [("2", "60", "6"), ("2", "140", "6")]
