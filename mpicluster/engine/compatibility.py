"""Checks at a job's start that Dask and Tornado still have the names that we call or override.
Where another way exists, as for the fork server, the code falls back instead."""

from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name

from ..errors import ClusterError

_NEEDED = {
    "distributed:Scheduler": "_reschedule check_idle_saturated check_worker_ttl "
    "client_desires_keys client_send "
    "client_releases_keys gather_on_worker handle_task_erred handle_worker_status_change "
    "request_remove_replicas start_http_server start_unsafe transition transitions worker_send",
    "distributed:Worker": "_instances execute start_http_server trigger_profile update_data",
    "distributed.scheduler:SchedulerState": "_add_to_processing decide_worker_non_rootish "
    "bulk_schedule_unrunnable_after_adding_worker is_rootish valid_workers",
    "distributed.stealing:WorkStealing": "move_task_request",
    "dask._task_spec:Task": "block_fusion substitute",
    "distributed:Nanny": "_on_worker_exit",
    "distributed.comm.tcp:BaseTCPConnector.client": "resolver",
    "distributed.comm.tcp": "TLS._read_extra TLSConnector._get_connect_args "
    "TLSListener._get_server_args TLSListener._prepare_stream TLSBackend._listener_class",
    "distributed.shuffle._core": "barrier_key id_from_key",
    "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin": "_calculate_worker_for "
    "_restart_shuffle",
    "tornado.iostream:SSLIOStream": "close_fd",
    "tornado.tcpserver": "SSLIOStream",
}


def check() -> None:
    for place, names in _NEEDED.items():
        try:
            for name in names.split():
                attrgetter(name)(resolve_name(place))
        except (ImportError, AttributeError) as error:
            package = place.replace(":", ".").partition(".")[0]
            raise ClusterError(
                f"mpicluster cannot use {package} {version(package)} ({error}). Upgrade "
                f"mpicluster, or install an older {package}"
            ) from None
