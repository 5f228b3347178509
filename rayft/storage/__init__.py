"""Files on a disk, S3, GCS, Azure and the Hugging Face hub, behind one set of functions.

    locations.py    paths and URIs as text
    stores.py       a URI's filesystem: its endpoint, region and credentials
    retries.py      which errors pass, and the waiting
    operations.py   list, read, write and remove
    ranges.py       random access
    scratch.py      temporary folders
    staging.py      a folder that appears whole
    growing.py      a file that is appended to
    azure.py        the account and the key of a location on Azure
    models.py       a node's copy of a model that is on a store
    adapters.py     a node's copy of an adapter, also from the hub
    hub_files.py    the files of a data set on the hub

Every failure is an `OSError`. Only temporary folders are removed together with their content.
"""

from rayft.storage.locations import (
    HUB_PREFIX,
    absolute,
    as_shipped,
    basename,
    is_on_a_store,
    is_uri,
    is_within,
    join,
    on_this_node,
    parent,
    same,
    split_query,
)
from rayft.storage.operations import (
    add_fence,
    check_fence,
    children,
    exists,
    file_sizes,
    info,
    read,
    remove,
    remove_files,
    upload,
    write,
    write_json,
)
from rayft.storage.ranges import download, open_file
from rayft.storage.retries import retrying, without_waiting
from rayft.storage.scratch import ScratchFolder
from rayft.storage.staging import staged_folder

__all__ = [
    "HUB_PREFIX",
    "ScratchFolder",
    "absolute",
    "add_fence",
    "as_shipped",
    "basename",
    "check_fence",
    "children",
    "download",
    "exists",
    "file_sizes",
    "info",
    "is_on_a_store",
    "is_uri",
    "is_within",
    "join",
    "on_this_node",
    "open_file",
    "parent",
    "read",
    "remove",
    "remove_files",
    "retrying",
    "same",
    "split_query",
    "staged_folder",
    "upload",
    "without_waiting",
    "write",
    "write_json",
]
