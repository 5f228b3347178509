"""Checks rayjob.yaml against KubeRay's own definition, with no cluster. Unknown fields count as mistakes.

Usage: python cluster/check_rayjob.py KUBERAY_CLONE/ray-operator/config/crd/bases/ray.io_rayjobs.yaml
"""

import sys
from pathlib import Path

import jsonschema
import yaml


def strict(schema: object) -> object:
    if isinstance(schema, list):
        return [strict(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: strict(value) for key, value in schema.items()}


job = yaml.safe_load(Path(__file__).with_name("rayjob.yaml").read_text())
versions = yaml.safe_load(Path(sys.argv[1]).read_text())["spec"]["versions"]
version = next(version for version in versions if job["apiVersion"] == f"ray.io/{version['name']}")
jsonschema.validate(job, strict(version["schema"]["openAPIV3Schema"]), jsonschema.Draft4Validator)
print("rayjob.yaml is valid")
