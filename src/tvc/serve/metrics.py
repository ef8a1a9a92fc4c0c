"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tvc.engine.dispatcher import Dispatcher


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tvc_requests", "Chat requests; 499 is a client that left.", ["status"], registry=registry
        )
        self.tokens = Counter("tvc_tokens", "Tokens of finished requests.", ["kind"], registry=registry)
        self.looks = Counter("tvc_looks", "Looks in finished requests.", registry=registry)
        waits = [0.05 * 2**power for power in range(14)]
        self.first_token = Histogram(
            "tvc_time_to_first_token_seconds", "From the request.", buckets=waits, registry=registry
        )
        batch = dispatcher.engine.max_batch
        gauges = {
            "sequences_running": ("In the batch.", lambda: min(dispatcher.running, batch)),
            "sequences_waiting": ("In the queue.", lambda: dispatcher.waiting + max(0, dispatcher.running - batch)),
        }
        for name, (meaning, read) in (gauges | dispatcher.engine.gauges()).items():
            Gauge(f"tvc_{name}", meaning, registry=registry).set_function(read)
