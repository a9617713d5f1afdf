"""What each instruction does: a module for each group of `instructions.py`, with a branch for each opcode.

`data` is the batch's buffer, cut off at the end of the message. All of these kernels are inlined into the
interpreter's loop, so that the registers stay out of memory.
"""
