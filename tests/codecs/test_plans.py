"""The planner's output and the instruction set, where the documentation or the machine relies on them."""

import importlib
import inspect
import re

import pytest

from occfm_worker.codecs.avro import compiled
from occfm_worker.codecs.avro.compiled import instructions
from occfm_worker.codecs.avro.compiled.machine import execute
from occfm_worker.codecs.avro.compiled.planner.passes import add_plan
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.writer_schema import WriterSchema
from occfm_worker.codecs.format import BoundMapping
from occfm_worker.codecs.mapping import event_mapping
from occfm_worker.settings.input import EventInput
from tests.codecs.topics import record


def test_the_worked_plan_in_the_docstring_is_the_real_one():
    schema = WriterSchema(
        record("View", id="string", referrer="string", price=["null", "double"], user="long")
    )
    settings = EventInput(id="id", fields=["price"], categorical=["user"])
    mapping = event_mapping(settings, "classification", "explicit", schema.name)
    program = Program()
    add_plan(program, b"", schema, BoundMapping(mapping), max_depth=64)

    real = re.sub(r"-?\d{10,}", "hash", program.listing()).splitlines()
    shown = re.findall(r"^    ([ \d]\d  [^#\n]*)", compiled.__doc__, re.MULTILINE)
    assert [line.rstrip() for line in shown] == real


@pytest.mark.parametrize("group", ["Read", "Flow", "Add", "Name", "Convert", "Row"])
def test_every_opcode_has_a_branch_in_the_machine(group):
    """The machine would pass over an opcode that it does not know."""
    source = inspect.getsource(importlib.import_module(f"{execute.__name__}.{group.lower()}"))
    assert set(re.findall(rf"opcode == {group}\.(\w+)", source)) == set(
        getattr(instructions, group).__members__
    )
