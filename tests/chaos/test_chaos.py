import pytest

from tests.chaos.campaign import run_campaign
from tests.chaos.faults import KINDS
from tests.chaos.volume import why_no_volume
from tests.support.stream import frappe


def test_the_guarantee_holds_through_one_fault_of_each_kind(java, data_folder, tmp_path):
    if reason := why_no_volume():
        pytest.skip(reason)
    kinds = [kind for kind in KINDS if kind != "kill_at_random"]
    figures = run_campaign(tmp_path, frappe(data_folder), kinds, seed=1)
    assert figures["steps repeated in those recoveries"] > 0
    assert figures["dead letters (events and labels)"] > 0
