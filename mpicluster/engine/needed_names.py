"""What we use of Dask and Tornado that they do not promise to keep. `compatibility` checks it, and
a test fails if the package uses a private name, or overrides one, that is not listed here.

Each table gives the entries of some classes or modules:

- `name` must exist, or be set by the constructor.
- `name(a, *, b)` or `async name(a, *, b)` must have just those parameters, beside `self`.
- `name(a, ...)` may have further ones, if they are optional.

Where another way exists, as for the fork server, the code falls back instead.
"""

from collections.abc import Mapping, Sequence

Table = Mapping[str, Sequence[str]]

#: From the moment that the user's process has both a cluster and `distributed`.
FOR_HANDLES: Table = {
    "distributed.client:Client": [
        "__init__(*, timeout, asynchronous, ...)",
        "_asynchronous",
        "_instances",
    ],
}

#: In any process that may have a client of ours.
FOR_CLIENTS: Table = {
    "distributed.cfexecutor:ClientExecutor": ["_wrap_future(future)"],
    "distributed.client": [
        "AllExit",
        "_get_global_client(...)",
        "_global_client_index",
        "_set_global_client(c, ...)",
        "format_dashboard_link(host, port)",
    ],
    "distributed.client:Client": [
        # Patched
        "async _ensure_connected(timeout, ...)",
        "async _gather(futures, ...)",
        "async _reconnect()",
        "async _retry(futures)",
        "_send_to_scheduler(msg)",
        "close(timeout, ...)",
        "map(func, *, key, pure, ...)",
        "shutdown()",
        "submit(func, *, key, pure, ...)",
        "sync(func, ...)",
        # Overridden
        "async _close(fast)",
        "dashboard_link",
        # Called
        "_send_to_scheduler_safe(msg, ...)",
        # State
        "_default_event_handlers",
        "_event_handlers",
        "_scheduler_identity",
        "_set_config",
        "futures",
        "scheduler_comm",
    ],
    "distributed.client:Future": [
        "__init__(key, client, ...)",
        "async _exception(...)",
        "async _result(...)",
        "async _traceback(...)",
    ],
    "distributed.client:FutureState": ["cancel(...)", "exception", "status"],
    "distributed.client:as_completed": ["_get_and_raise()", "with_results"],
    "distributed.objects": ["format_dashboard_link(host, port)"],
    "distributed.worker:Worker": ["_instances"],
    "tornado.iostream:IOStream": ["start_tls(server_side, ...)"],
    "tornado.iostream:SSLIOStream": ["close_fd()"],
}

_OF_SCHEDULER: Table = {
    "distributed.scheduler": ["heartbeat_interval(n, ...)"],
    "distributed.scheduler:Scheduler": [
        # Overridden
        "_add_to_processing(ts, ws, stimulus_id)",
        "_create_taskstate_from_graph(*, dsk, client, start, keys, ordered, annotations_by_type, "
        "global_annotations, stimulus_id, submitting_task, span_metadata, ...)",
        "async add_client(comm, client, versions)",
        "check_idle_saturated(ws, occ)",
        "async check_worker_ttl()",
        "client_desires_keys(keys, client)",
        "async close(timeout, reason)",
        "decide_worker_non_rootish(ts)",
        "async gather(keys, serializers)",
        "handle_task_erred(key, stimulus_id, ...)",
        "handle_worker_status_change(status, worker, stimulus_id)",
        "identity(...)",
        "is_rootish(ts)",
        "remove_client(client, stimulus_id)",
        "async remove_worker(address, *, stimulus_id, expected, close)",
        "async restart_workers(workers, *, timeout, wait_for_workers, on_error, stimulus_id, ...)",
        "async scatter(data, workers, client, ...)",
        "start_http_server(routes, dashboard_address, ...)",
        "async start_unsafe()",
        "valid_workers(ts)",
        # Called
        "_reschedule(key, worker, *, stimulus_id, ...)",
        "adaptive_target(...)",
        "bulk_schedule_unrunnable_after_adding_worker(ws, ...)",
        "client_releases_keys(keys, client, stimulus_id, ...)",
        "client_send(client, msg, ...)",
        "coerce_hostname(host, ...)",
        "async gather_on_worker(worker_address, who_has, ...)",
        "request_remove_replicas(addr, keys, *, stimulus_id, ...)",
        "stimulus_queue_slots_maybe_opened(*, stimulus_id, ...)",
        "transition(key, finish, stimulus_id, ...)",
        "transitions(recommendations, stimulus_id, ...)",
        "worker_send(worker, msg, ...)",
        # State
        "_active_graph_updates",
        "_workdir",
        "aliases",
        "allowed_failures",
        "client_comms",
        "clients",
        "extensions",
        "handlers",
        "host_info",
        "idle",
        "idle_task_count",
        "n_tasks",
        "plugins",
        "queued",
        "running",
        "stream_handlers",
        "task_prefixes",
        "tasks",
        "total_nthreads",
        "transition_counter",
        "unrunnable",
        "workers",
    ],
    "distributed.scheduler:ClientState": ["client_key", "last_seen", "wants_what"],
    "distributed.scheduler:TaskState": [
        "priority",
        "resource_restrictions",
        "run_id",
        "run_spec",
        "suspicious",
        "worker_restrictions",
    ],
    "distributed.scheduler:WorkerState": ["last_seen", "long_running", "memory_limit", "status"],
    "distributed.collections:HeapSet": ["__init__(*, key, ...)", "peek(...)", "sorted(...)"],
    "distributed.shuffle._core": ["barrier_key(shuffle_id, ...)", "id_from_key(key, ...)"],
    "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin": [
        "_calculate_worker_for(spec)",
        "_restart_shuffle(id, scheduler, *, stimulus_id, ...)",
    ],
    "distributed.stealing:WorkStealing": ["move_task_request(ts, victim, thief, ...)"],
}

_OF_WORKERS: Table = {
    "distributed.nanny:Nanny": ["async _on_worker_exit(exitcode)"],
    "distributed.worker:Worker": [
        # Overridden
        "async execute(key, *, stimulus_id)",
        "handle_stimulus(...)",
        "start_http_server(routes, dashboard_address, ...)",
        "trigger_profile()",
        "update_data(data, stimulus_id)",
        # Called
        "batched_send(msg, ...)",
        # State
        "active_keys",
        "active_threads",
        "active_threads_lock",
        "executors",
        "memory_manager",
        "startup_information",
    ],
    "distributed.worker_memory:WorkerMemoryManager": ["memory_limit", "memory_target_fraction"],
    "distributed.worker_state_machine:WorkerState": [
        "available_resources",
        "constrained",
        "executing",
        "in_flight_tasks",
        "in_flight_workers",
        "long_running",
        "nthreads",
        "ready",
        "running",
        "total_resources",
    ],
    "distributed.worker_state_machine:TaskState": ["coming_from", "start_time"],
    "distributed.worker_state_machine:ComputeTaskEvent": ["annotations", "priority", "who_has"],
    "distributed.worker_state_machine:ExecuteFailureEvent": [
        "exception",
        "exception_text",
        "start",
        "traceback_text",
    ],
    "distributed.worker_state_machine:ExecuteSuccessEvent": ["start", "stop"],
    "distributed.worker_state_machine:RescheduleEvent": ["__init__(*, key, stimulus_id, ...)"],
    "distributed.worker_state_machine:UnpauseEvent": ["__init__(*, stimulus_id, ...)"],
    "distributed.threadpoolexecutor:ThreadPoolExecutor": ["_max_workers"],
    "distributed.utils": ["thread_state"],
    "distributed.utils_comm": ["async gather_from_workers(who_has, rpc, ...)"],
}

_OF_GRAPHS: Table = {
    "dask._task_spec": ["Alias", "DataNode", "Dict", "GraphNode", "NestedContainer", "TaskRef"],
    "dask._task_spec:Task": ["args", "block_fusion", "func", "kwargs", "substitute(subs, ...)"],
}

_OF_CONNECTIONS: Table = {
    "distributed.core:Server": ["async listen(port_or_addr, ...)"],
    "distributed.comm.registry": ["backends"],
    "distributed.comm.tcp:BaseTCPConnector.client": ["resolver"],
    "distributed.comm.tcp:TLSBackend": ["_connector_class", "_listener_class"],
    "distributed.comm.tcp:TLSConnector": ["async connect(address, deserialize, ...)"],
    "distributed.comm.tcp:TLSListener": [
        "async on_connection(comm, ...)",
        "async start()",
        "stop()",
    ],
    "distributed.security:Security": ["get_connection_args(role)", "get_listen_args(role)"],
    "tornado.netutil:Resolver": ["initialize(...)", "resolve(host, port, ...)"],
    "tornado.tcpserver": ["SSLIOStream"],
}

FOR_JOBS = (FOR_CLIENTS, _OF_SCHEDULER, _OF_WORKERS, _OF_GRAPHS, _OF_CONNECTIONS)

#: Once the dashboard is first opened, as its modules are slow to import.
FOR_INFO_PAGES: Table = {"distributed.http.scheduler.info": ["rel_path_statics"]}

#: In the Jupyter server.
FOR_SIDEBAR: Table = {"dask_labextension.manager:manager": ["_cluster_names", "_clusters"]}
