"""The release gate never passes a poor model just because the old system's file is hard to read."""

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
GOLD = RANDOM.choice(["Billing", "Delivery"], 400)
GOOD = np.where(RANDOM.random(400) < 0.9, GOLD, RANDOM.choice(["Billing", "Delivery"], 400))
COIN = RANDOM.choice(["Billing", "Delivery"], 400)
MOST = np.arange(400) % 4 > 0


@pytest.mark.parametrize(
    ("old", "status", "named"),
    [
        (GOOD, 3, ""),
        (np.char.lower(GOOD), 3, '"billing" as "Billing"'),
        (np.where(MOST, np.char.upper(GOOD), GOOD), 3, '"BILLING" as "Billing"'),
        (np.where(MOST, "", GOOD), 3, ""),
        (np.where(GOOD == "Billing", "0", "1"), 1, "old.csv"),
        (np.where(GOOD == "Billing", "invoices", GOOD), 1, '"invoices"'),
        ([""] * 400, 1, "old.csv"),
    ],
    ids=["plain", "lower", "mostly upper", "mostly blank", "numbers", "one renamed", "blank"],
)
def test_a_coin_toss_never_passes(run, write_csv, old, status, named):
    for name, predicted in ("old.csv", old), ("new.csv", COIN):
        write_csv(name, zip(GOLD, predicted, strict=True), ("label", "predicted"))
    settings = "runs=[old.csv,new.csv]", "fail_if_worse=true", "bootstrap.resamples=500"
    assert named in run("compare", *settings, status=status, folder="compared").err
