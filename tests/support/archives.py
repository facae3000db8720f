"""Saved files, packed again with changes."""

import hashlib
import json
import zipfile


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, contents, compression=zipfile.ZIP_STORED):
    temporary = path.with_suffix(".temporary")  # a graph that was loaded from the old file still maps it
    with zipfile.ZipFile(temporary, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    temporary.replace(path)


def edit_manifest(path, change, extra={}):  # noqa: B006 - never changed
    """Apply `change` to the manifest, and mend the checksums, as another writer would."""
    contents = members(path) | extra
    manifest = json.loads(contents["manifest.json"])
    manifest["members"] |= {name: hashlib.sha256(data).hexdigest() for name, data in extra.items()}
    change(manifest)
    contents["manifest.json"] = json.dumps(manifest).encode()
    contents["manifest.sha256"] = hashlib.sha256(contents["manifest.json"]).hexdigest().encode()
    repack(path, contents)
