"""The last step of a job: the switch from the old dataset, or from none, to the new one.

The commit is first written down, and every step of it can be repeated. So a rerun completes a
commit that was interrupted, and no atomic rename is needed.
"""

import json
from typing import Any

from tfshards._base.errors import DatasetError
from tfshards._build.workspace import COMMIT, STAGED, Workspace
from tfshards._format import layout
from tfshards._format.manifest import Manifest
from tfshards._format.verify import checksum_problem
from tfshards._storage import storage


def commit(
    workspace: Workspace, manifest: Manifest, old: Manifest | None, old_files: set[str]
) -> None:
    unused = sorted(old_files - manifest.written_files())
    plan: dict[str, Any] = {
        "manifest": manifest.to_json(),
        "replacing": workspace.replacing,
        "retired": [name for name in unused if _is_ours(workspace.out_dir, name, old)],
    }
    storage.sync_folder(workspace.url(STAGED))
    storage.sync_folder(workspace.out_dir)
    storage.write(workspace.url(COMMIT), json.dumps(plan).encode(), scratch=workspace.url(STAGED))
    storage.sync_folder(workspace.url())
    _carry_out(workspace, manifest, plan["retired"])


def _is_ours(out_dir: str, name: str, old: Manifest | None) -> bool:
    """Whether tfshards wrote a file of the old dataset, and so may remove it.

    A file whose name the format does not define must still have the checksum that the manifest
    records.
    """
    if layout.is_data_file(name) or not old:
        return layout.is_data_file(name)
    url = storage.join(out_dir, name)
    return bool(storage.info(url)) and not checksum_problem(url, old.files[name]["crc32c"])


def interrupted_commit(out_dir: str) -> dict[str, Any]:
    """Returns the plan of a commit that has not ended, or an empty one."""
    url = Workspace(out_dir).url(COMMIT)
    try:
        return json.loads(storage.read_if_present(url) or b"{}")
    except ValueError:
        raise DatasetError(
            f"{url} is damaged, so nothing says which files in {out_dir} are old and which are "
            "new. Write the dataset to another folder."
        ) from None


def complete_commit(out_dir: str) -> bool:
    """Completes an interrupted commit, and returns whether there was one."""
    if not (plan := interrupted_commit(out_dir)):
        return False
    workspace = Workspace(out_dir, plan["replacing"])
    workspace.make_folders()
    _carry_out(workspace, Manifest.from_json(plan["manifest"]), plan["retired"])
    return True


def _carry_out(workspace: Workspace, manifest: Manifest, retired: list[str]) -> None:
    out_dir = workspace.out_dir
    manifest_url = storage.join(out_dir, layout.MANIFEST)
    if workspace.replacing:
        # The old manifest goes first, so that it never describes a mix of old and new shards.
        storage.remove(manifest_url)
        storage.sync_folder(out_dir)
        waiting = storage.sizes(workspace.url(STAGED))

        def unstage(name: str) -> None:
            if storage.base_name(staged := workspace.output_url(name)) in waiting:
                storage.move(staged, storage.join(out_dir, name))

        storage.for_each(unstage, sorted(manifest.written_files()), out_dir)
        old = (storage.join(out_dir, name) for name in retired if layout.is_plain_name(name))
        storage.for_each(storage.remove, old, out_dir)
        storage.sync_folder(out_dir)
    storage.write(manifest_url, manifest.to_bytes(), scratch=workspace.url(STAGED))
    storage.sync_folder(out_dir)
    workspace.remove()
