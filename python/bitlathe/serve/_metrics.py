"""What `/metrics` shows."""

from collections.abc import Iterator

from bitlathe._llm import LLM
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "bitlathe_requests", "Completion requests by status; 499 if the client left", ["status"], registry=registry
        )
        self.sequences = Gauge("bitlathe_sequences", "Sequences that run or wait", registry=registry)
        self.prompt_tokens = Counter("bitlathe_prompt_tokens", "Tokens in prompts", registry=registry)
        self.cached_tokens = Counter("bitlathe_cached_tokens", "Prompts' tokens that were reused", registry=registry)
        self.generated_tokens = Counter("bitlathe_generated_tokens", "New tokens", registry=registry)
        self.first_token_seconds = Histogram(
            "bitlathe_first_token_seconds", "From a request to its first token", buckets=SECONDS, registry=registry
        )
        self.request_seconds = Histogram(
            "bitlathe_request_seconds", "From a request to its whole answer", buckets=SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """The engine keeps these itself."""
        counters = self._llm._counters()
        yield GaugeMetricFamily("bitlathe_pages_in_use", "KV cache pages that sequences hold", counters.pages_in_use)
        yield CounterMetricFamily("bitlathe_pauses", "Times that a sequence was preempted", counters.pauses)
        yield CounterMetricFamily("bitlathe_drafted_tokens", "Tokens that the draft proposed", counters.drafted_tokens)
        yield CounterMetricFamily("bitlathe_accepted_tokens", "Drafted tokens that were kept", counters.accepted_tokens)
