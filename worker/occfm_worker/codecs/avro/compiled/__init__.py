"""The compiled Avro reader: a fast path from a batch of messages to columns, with no Python object between.

For each writer's schema, `planner/` compiles the schema and the mapping into a **plan**: a short program for
a register machine. `machine/` is the numba kernel that runs plans. `instructions.py` is the language between
the two, and `reader.py` puts them together. Start at `instructions.py`.

## A worked plan

Take the record `View {id: string, referrer: string, price: [null, double], user: long}`, with the mapping
`id = "id"`, `fields = ["price"]` and `categorical = ["user"]`. The mapping first becomes a list of **uses**,
each of which wants the value at one path. The planner then goes through the schema in the order of its
bytes. It reads every value, since Avro cannot skip, and follows each with the instructions for its uses:

     0  Row.TIME_FROM_KAFKA         # No field is mapped to the time.
     1  Read.STRING                 # id goes into the register `text`,
     2  Row.HOLD_TEXT               # and is kept in slot 0.
     3  Read.STRING                 # referrer has no use.
     4  Flow.UNION 0 2              # price has two branches:
     5  data 9                      # null goes on at 9,
     6  data 7                      # and double at 7.
     7  Read.DOUBLE
     8  Add.NUMBER hash 2 hash      # The hashes are those of its name, and of its group's wildcard.
     9  Read.LONG                   # user goes into `integer`.
    10  Convert.INTEGER_TO_TEXT     # A category is hashed from its text.
    11  Add.CATEGORY hash 32 hash
    12  Row.CHECK_TIME
    13  Row.FINISH 1                # One slot makes the id.
    14  Flow.END

`Program.listing()` prints any plan in this form.

## What the machine decides

It has the last word on **structure**: it rejects bytes that are not sound Avro, and whatever it passes,
fastavro can read in bounded time and memory. About **values** it only ever says yes. If it doubts one, or
the planner had no instruction for it, the message is **deferred** to `codecs/record.py`, which defines the
result and words every error. So deferring is always right, and only slow.

## Adding an instruction

1. Give it a member of its group's enum in `instructions.py`, and say there what its operands are.
2. Give it a branch in that group's kernel in `machine/execute/`. Use `defer_unless` wherever Python might
   give another result. Indices are not checked, so test any that comes from the message.
3. Emit it from the planner. A conversion by the value's kind belongs in `planner/values.py`, in `serve`.
4. Make `tests/codecs/random_topics.py` generate its case. `test_agreement.py` then holds the machine to
   `record.py` on sound and on corrupted messages, with numba's bounds checks on.
"""
