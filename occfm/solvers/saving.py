"""A learner with its options, as a state and as a model file."""

import dataclasses

from occfm.solvers.learner import Learner, Options
from occfm.solvers.registry import restore_learner
from occfm.storage.model_file import (
    CorruptFile,
    FilePath,
    ModelFileError,
    NewerFormat,
    read_state,
    write_state,
)
from occfm.storage.state import State, nest


def save_model(learner: Learner, path: FilePath) -> None:
    write_state(model_state(learner), path)


def load_model(path: FilePath) -> Learner:
    return learner_of(read_state(path))


def model_state(learner: Learner) -> State:
    """A learner's state with its options: all that `learner_of` needs. More parts may be put beside them."""
    return nest(options=State(dataclasses.asdict(learner.options), {}), learner=learner.state())


def options_of(state: State) -> Options:
    if not {"options", "learner"} <= state.values.keys():
        raise ModelFileError("the file holds no model: it may be another part of a checkpoint")
    try:
        return Options(**state.values["options"])
    except TypeError as error:
        raise NewerFormat(
            f"the model has options that this release lacks ({error}): upgrade occfm"
        ) from error
    except ValueError as error:
        raise CorruptFile(f"the model's options are unsound: {error}") from error


def learner_of(state: State) -> Learner:
    return restore_learner(options_of(state), state.part("learner"))
