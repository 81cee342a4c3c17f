"""The checks on torchrun's nodes and devices: `torchrun ... -m conformance.torchrun PYTEST_ARGUMENTS`."""

import argparse
import contextlib
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from conformance.judge.process import CLUSTER, PRELOAD
from conformance.ranks.cluster import Cluster
from conformance.ranks.launcher import CAN_FORK, Server
from conformance.ranks.relay import Relay, Seat, follow
from conformance.scratch import ScratchFolder

# A process may have nothing to do for a whole run. A peer's death ends its wait at once.
_PATIENCE = timedelta(days=7)
# On a laptop these keep the ranks off GPUs and on loopback. Here they are the user's to set.
_USERS_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME")


class _UseCluster:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[CLUSTER] = self._cluster


def main() -> int:
    device_type, backend, pytest_arguments = _arguments()
    dist.init_process_group("gloo", timeout=_PATIENCE)
    # An accelerator's driver does not survive a fork.
    server = Server(
        PRELOAD,
        fork=CAN_FORK and device_type == "cpu",
        variables={name: os.environ.get(name) for name in _USERS_VARIABLES},
    )
    # In /tmp, since a socket's path is short and a shared TMPDIR may hold none.
    with contextlib.closing(server), contextlib.closing(ScratchFolder("hp-relay-", "/tmp")) as private:
        seat, shares_files = Seat(server.launcher), _nodes_share_files()
        if dist.get_rank():
            return follow(seat)
        address, nodes = f"{private.path}/socket", int(os.environ.get("GROUP_WORLD_SIZE", 1))
        relay = Relay(seat, address)
        cluster = Cluster(address, dist.get_world_size(), nodes, device_type, backend, shares_files)
        # This package was imported before pytest could rewrite its asserts.
        quiet = "-Wignore::pytest.PytestAssertRewriteWarning"
        code = int(pytest.main([*pytest_arguments, quiet], [_UseCluster(cluster)]))
        relay.finish(code)
        return code


def _arguments() -> tuple[str, str, list[str]]:
    parser = argparse.ArgumentParser(
        "torchrun ... -m conformance.torchrun", epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--hp-device", help="a device type (default: the accelerator, or else cpu)")
    parser.add_argument("--hp-backend", help="torch.distributed's back end (default: the device's own)")
    own, others = parser.parse_known_args()
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        parser.error("start this with torchrun")
    if not any(argument.startswith("--hp-") for argument in others):
        parser.error("say what to judge, with --hp-family, --hp-model or --hp-shrink")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = [accelerator.type, "cpu"] if accelerator else ["cpu"]
    if (device_type := own.hp_device or present[0]) not in present:
        parser.error(f"--hp-device {device_type}: this node has only {' and '.join(present)}")
    backend = own.hp_backend or dist.get_default_backend_for_device(device_type)
    if not dist.is_backend_available(backend):
        parser.error(f"--hp-backend {backend}: this build of torch lacks it")
    return device_type, backend, others


def _nodes_share_files() -> bool:
    with contextlib.closing(ScratchFolder("hp-shared-")) as own:
        names = [own.path.name]
        dist.broadcast_object_list(names)
        sees_it = torch.tensor(int(Path(tempfile.gettempdir(), names[0]).exists()))
        dist.all_reduce(sees_it, dist.ReduceOp.MIN)
    return bool(sees_it)


if __name__ == "__main__":
    sys.exit(main())
