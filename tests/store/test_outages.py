"""An unreachable store is never taken for an empty one, and no failure shows a credential."""

import os
import shutil
import tempfile
import time
import traceback

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pydantic import ValidationError

from occfm_worker.errors import UsageError
from occfm_worker.formats.errors import NoSuchStore, NotRemoved, StoreUnavailable
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.folder import Folder
from occfm_worker.store.store import CheckpointStore, read_model
from tests.support.checkpoints import bits_of, checkpoint_of, state_of
from tests.support.s3 import KEY, SECRET, options_for
from tests.support.s3_stand_in import CREDENTIAL_ERRORS, LOST_BUCKET_ERRORS
from tests.support.waiting import free_port

CALLS = {
    "write": lambda store: store.write(checkpoint_of(1)),
    "recover": lambda store: store.newest_sound("regression", print),
    "delta": lambda store: store.attach_delta(1, 1, 0, 0),
}


def store_at(url, options=None):
    return CheckpointStore(CheckpointSettings(store=str(url), options=options or {}), "app", 0)


@pytest.mark.parametrize("call", CALLS)
def test_a_file_in_the_folders_place(tmp_path, call):
    (tmp_path / "store").touch()
    with pytest.raises(StoreUnavailable, match="store/app"):
        CALLS[call](store_at(tmp_path / "store"))


@pytest.mark.parametrize("call", CALLS)
def test_a_server_that_is_down(s3, call):
    with pytest.raises(StoreUnavailable, match="Could not connect"):
        CALLS[call](store_at(s3.new_url(), options_for(free_port())))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("wrong", ["key", "secret"])
def test_wrong_credentials(s3, call, wrong):
    with pytest.raises(StoreUnavailable) as raised:
        CALLS[call](store_at(s3.new_url(), s3.options | {wrong: "mistyped-credential"}))
    shown = "".join(traceback.format_exception(raised.value.with_traceback(None)))
    assert not [text for text in (KEY, SECRET, "mistyped-credential") if text in shown]


@pytest.mark.parametrize("refusal", CREDENTIAL_ERRORS + LOST_BUCKET_ERRORS)
def test_no_refusal_passes_for_a_missing_or_damaged_file(stand_in, refusal):
    store = store_at(stand_in.url, stand_in.options)
    folder = Folder(stand_in.url, stand_in.options)
    manifest = store.write(checkpoint_of(1))
    attachment = store.attach(1, state_of(1))
    folder.write("file", b"content")
    stand_in.refusal = lambda path: refusal
    for call in (
        store.manifests,
        lambda: store.load(manifest),
        lambda: store.attachment(attachment),
        lambda: folder.read_spans([("file", 0, 3)]),
    ):
        with pytest.raises(StoreUnavailable):
            call()


def test_only_the_size_of_a_file_says_that_a_range_is_beyond_its_end(monkeypatch):
    """For such a range, gcsfs and adlfs raise their own clients' errors, which are no OSError."""

    def refuse(*_):
        raise RuntimeError("416, or any other failure")

    folder = Folder("memory://ranges", {})
    folder.write("file", b"content")
    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    assert folder.read_spans([("file", 7, 9)]) == [b""]
    with pytest.raises(StoreUnavailable, match="any other failure"):
        folder.read_spans([("file", 6, 9)])


def test_a_folder_that_cannot_be_listed_is_not_an_empty_one(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("denied")

    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    with pytest.raises(StoreUnavailable, match="denied"):
        store_at("memory://listings").manifests()


def test_a_temporary_folder_that_vanishes_is_no_fault_of_a_checkpoint(stand_in, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    store = store_at(stand_in.url, stand_in.options)
    manifest = store.write(checkpoint_of(1))
    stand_in.refusal = lambda path: shutil.rmtree(scratch, ignore_errors=True)
    with pytest.raises(StoreUnavailable):
        store.load(manifest)
    stand_in.refusal = lambda path: None
    assert store.load(manifest).version == 1


def test_what_a_killed_process_left_in_the_temporary_folder_is_removed(stand_in, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for name, age_s in {"occfm-transfer-old": 4000, "occfm-transfer-busy": 3000, "occfm-other": 4000}.items():
        (scratch / name).mkdir(parents=True)
        (scratch / name / "file").write_bytes(b"a model")
        os.utime(scratch / name, (time.time() - age_s,) * 2)
    store_at(stand_in.url, stand_in.options).write(checkpoint_of(1))
    assert {folder.name for folder in scratch.iterdir()} == {"occfm-transfer-busy", "occfm-other"}


def test_a_poll_for_an_absent_delta_is_one_request(stand_in):
    assert store_at(stand_in.url, stand_in.options).attach_delta(1, 1, 0, 0) is None
    assert stand_in.requests == ["GET /bucket/app/shard-1/shares/0/000000000000.v3.safetensors"]


def test_a_large_model_goes_to_s3_in_parts_and_no_file_holds_a_credential(s3):
    store = store_at(s3.new_url(), s3.options)
    model = state_of(1, size=14_000_000)
    manifest = store.write(checkpoint_of(1, parts={"model": model}))
    assert "-" in s3.files.info(manifest.model_url)["ETag"]
    assert bits_of(store.load_part(manifest, "model")) == bits_of(model)
    stored = repr(manifest).encode() + s3.files.cat_file(f"{manifest.url}/manifest.json")
    assert KEY.encode() not in stored and SECRET.encode() not in stored


def test_settings_do_not_show_their_options():
    settings = CheckpointSettings(options={"secret": SECRET})
    assert SECRET not in f"{settings} {settings!r} {settings.model_dump()} {settings.model_dump_json()}"


def test_credentials_can_come_from_a_variable_and_a_file(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("STORE_KEY", KEY)
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    indirect = {"key": {"env": "STORE_KEY"}, "secret": {"file": str(tmp_path / "secret")}}
    store = store_at(s3.new_url(), s3.options | indirect)
    assert store.write(checkpoint_of(1)) in store.manifests()


def test_options_from_variables_can_be_booleans():
    assert CheckpointSettings(options={"use_ssl": "false"}).options == {"use_ssl": False}


@pytest.mark.parametrize("url", ["memory://me:hunter2@host/x", "memory://host/x?token=hunter2"])
def test_a_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(ValidationError, match=r"checkpoint\.options") as raised:
        CheckpointSettings(store=url)
    assert "hunter2" not in str(raised.value)


def test_a_model_url_is_reported_without_its_token():
    with pytest.raises(UsageError, match="memory://models/best does not exist"):
        read_model("memory://me:hunter2@models/best?token=hunter2", CheckpointSettings())


def test_an_unknown_kind_of_store_is_named():
    with pytest.raises(UsageError, match="nosuch"):
        store_at("nosuch://bucket")


def test_a_missing_bucket_and_refused_deletions_are_found(s3, monkeypatch):
    store = store_at("s3://no-such-bucket/occfm", s3.options)
    for first_use in (lambda: store.claim.require("a cluster"), store.check_access):
        with pytest.raises(NoSuchStore, match="no-such-bucket"):
            first_use()

    store = store_at(s3.new_url(), s3.options)
    store.check_access()

    async def refuse_in_the_answers_body(*arguments, **options):
        return []

    monkeypatch.setattr(type(s3.files), "_bulk_delete", refuse_in_the_answers_body)
    with pytest.raises(NotRemoved, match="right to delete"):
        store.check_access()
