#include "runtime/backends/cuda/cuda_graph.hpp"

#include "runtime/backends/cuda/context.hpp"
#include "runtime/backends/cuda/cuda_executable.hpp"

namespace bitlathe::cuda {
namespace {

thread_local bool is_within_capture = false;

// It is the only one that a next node would depend on.
Handle last_node_of(Stream stream) {
  int status = 0;
  const Handle* nodes = nullptr;
  std::size_t count = 0;
  driver().describe_capture(stream, &status, nullptr, nullptr, &nodes, &count);
  return std::span(nodes, count).back();
}

}  // namespace

Buffer capture_stream() { return made(driver().create_stream, driver().destroy_stream, non_blocking); }

Buffer captured(const Work& enqueue, Stream stream) {
  const Driver& api = driver();
  api.begin_capture(stream, relaxed_capture);
  try {
    is_within_capture = true;
    enqueue(stream);
    is_within_capture = false;
  } catch (...) {
    is_within_capture = false;
    if (Handle part = nullptr; api.end_capture.unchecked(stream, &part) == 0) api.destroy_graph.unchecked(part);
    throw;
  }
  return made([&](Handle* handle) { api.end_capture(stream, handle); }, api.destroy_graph);
}

Buffer instance_of(const Buffer& graph) {
  return made(driver().instantiate_graph, driver().destroy_instance, graph.get(), 0ULL);
}

bool is_own_capture() { return is_within_capture; }

CudaGraph::CudaGraph(std::span<BoundLaunch* const> launches, Handle context) : context_(context) {
  const Entered entered(context_);
  const auto enqueue = [&](Stream stream) {
    for (BoundLaunch* launch : launches) {
      launch->executable->start(*launch, stream);
      nodes_.push_back(last_node_of(stream));
    }
  };
  graph_ = captured(enqueue, capture_stream().get());
  instance_ = instance_of(graph_);
}

void CudaGraph::update(std::size_t node, BoundLaunch& launch) {
  dynamic_cast<const CudaExecutable&>(*launch.executable).update(launch, instance_.get(), nodes_[node]);
}

void CudaGraph::start(Stream stream) {
  const Entered entered(context_);
  driver().launch_graph(instance_.get(), stream);
}

}  // namespace bitlathe::cuda
