"""The names that a user may give to a model file."""

from pathlib import Path

from occfm_worker.errors import UsageError

# fmt: off
_OTHER_FORMATS = {
    ".onnx", ".ort", ".pmml", ".pfa", ".pb", ".tflite", ".keras", ".h5", ".hdf5", ".pt", ".pth",
    ".torchscript", ".mlmodel", ".mlpackage", ".gguf", ".mojo", ".ubj", ".cbm", ".vw", ".rds",
    ".pkl", ".pickle", ".joblib", ".dill", ".skops", ".npy", ".npz", ".mat",
    ".json", ".jsonl", ".yaml", ".yml", ".toml", ".xml", ".html", ".txt",
    ".csv", ".tsv", ".xlsx", ".parquet", ".avro", ".arrow", ".feather",
    ".zip", ".jar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".7z",
}
# fmt: on


def check_model_name(path: Path) -> None:
    """Raises `UsageError` if the name promises another format than a model file's, as `m.onnx` does."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(
            f"cannot write {path}: occfm saves a model only as a safetensors file, and not as {path.suffix}. "
            f"Name it {path.with_suffix('').with_suffix('.safetensors')}"
        )
