"""Works out what an experiment needs of a cluster, and fills in a provider's template."""

import importlib.metadata
import json
import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import jinja2

from slicerl.cluster.infra.machines import SliceGroup
from slicerl.config import Config
from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError, raise_all
from slicerl.preflight.settings import check_cluster

_SPARE_SLICES = 1
"""For each type. A replacement can then start while the lost slice is still being deleted."""
_EXTRA_OF_ENV = {"reasoning_gym": "gym", "verifiers": "verifiers"}
_FORMS = {
    "name": (r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", "up to 30 small letters, digits and hyphens"),
    "project": (r"PROJECT_ID|[a-z][a-z0-9-]*[a-z0-9]", "a project's id, such as my-project"),
    "zone": (r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", "a zone, such as us-central1-a"),
    "image": (r"[A-Za-z0-9][A-Za-z0-9_./:@-]*", "an image's name, such as REGISTRY/slicerl:v1"),
}
"""The form of each of the user's texts. None has a character that a shell would act on."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a cluster needs that an experiment does not say. Each field is a flag of the command."""

    name: str
    project: str
    zone: str | None
    """None takes a zone that has the learner's generation."""
    image: str
    spot: bool

    def __post_init__(self) -> None:
        raise_all(
            InputError(f"--{field} is {text!r:.200}.", f"Give {wanted}.")
            for field, (form, wanted) in _FORMS.items()
            if (text := getattr(self, field)) is not None and not re.fullmatch(form, text)
        )


def manifest(config: Config, provider: str, site: Site, extras: Collection[str] = ()) -> str:
    """Returns the YAML for `ray up` if the provider is gcp, or for `kubectl` if it is kuberay.

    Nodes get the `extras` as well as the one that `env.type` needs.
    """
    groups = _slice_groups(config)
    if provider == "gcp":
        raise_all(_not_in_tpu_api(group) for group in groups if group.offer.runtime is None)
    zone = site.zone or groups[0].offer.zone
    if site.zone is None and len({group.offer.zone for group in groups}) > 1:
        log.warning("%s may lack one of these generations. Choose the zone with --zone.", zone)
    needed = {*extras, _EXTRA_OF_ENV.get(config.env.type)}

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["quoted"] = json.dumps  # YAML would read a name such as `no` as false.
    return templates.get_template(f"{provider}.yaml.jinja").render(
        site=site,
        zone=zone,
        region=zone.rpartition("-")[0],
        groups=groups,
        extras=sorted(filter(None, needed)),
        has_sandboxes=_has_sandboxes(config),
        ray_version=importlib.metadata.version("ray"),
    )


def _has_sandboxes(config: Config) -> bool:
    """A pod is given more rights only if the settings say that it will run bubblewrap."""
    env = config.env
    return env.sandbox == "local" or (env.sandbox == "auto" and env.type == "code")


def _slice_groups(config: Config) -> list[SliceGroup]:
    """Returns a group for each type of slice that the experiment names, the learner's first."""
    cluster = config.cluster
    if cluster.learner_slice is None:
        raise InputError(
            "The experiment names no slice for the learner.",
            "Set cluster.learner_slice and cluster.rollout_slice, as in "
            "`--cluster.learner_slice v6e-32 --cluster.rollout_slice v6e-8`.",
        )
    # As a rehearsal, which may have local files. The job that is submitted names its bucket.
    raise_all(check_cluster(replace(config, cluster=replace(cluster, platform="cpu", mode="auto"))))

    counts = Counter({SliceType.parse(cluster.learner_slice): cluster.learner_slices})
    if cluster.rollout_slice:
        counts[SliceType.parse(cluster.rollout_slice)] += cluster.rollout_workers
    if config.teacher.slice:
        counts[SliceType.existing(config.teacher.slice, "teacher.slice")] += 1
    return [SliceGroup(kind, count + _SPARE_SLICES) for kind, count in counts.items()]


def _not_in_tpu_api(group: SliceGroup) -> InputError:
    return InputError(
        f"`ray up` cannot launch {group.kind.name}, since Google's TPU API does not offer "
        f"{group.kind.chip.generation}.",
        "Use `--for kuberay`, or slices of another generation.",
    )
