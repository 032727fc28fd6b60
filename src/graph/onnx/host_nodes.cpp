#include "graph/onnx/host_nodes.hpp"

#include <algorithm>
#include <limits>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "graph/onnx/operator.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::graph::onnx {
namespace {

using Arrays = std::vector<Array>;

double number_in(const Array& array, Stream stream) {
  if (element_count(array.view.shape) != 1)
    throw value_error("a count or a condition must be one number, not {}", bracketed(array.view.shape));
  return load_number(on_host(array.view, stream).view.data, array.view.dtype);
}

Array array_of(std::int64_t value, DType dtype) {
  Array array = host_array(dtype, {});
  store_number(array.view.data, dtype, static_cast<double>(value));
  return array;
}

// What a loop carries from turn to turn, and what it gathers from each.
class Turns {
 public:
  Turns(const HostNode& host, std::size_t first, std::size_t count) : host_(&host) {
    for (std::size_t i = first; i < first + count; ++i) {
      if (!host.inputs[i]) throw value_error("its input {} is missing", i);
      states.push_back(*host.inputs[i]);
    }
  }

  void keep(std::span<const Array> results) {
    if (results.size() < states.size()) throw value_error("its graph has too few outputs");
    std::ranges::copy(results.first(states.size()), states.begin());
    gathered_.resize(results.size() - states.size());
    for (std::size_t i = 0; i < gathered_.size(); ++i) gathered_[i].push_back(results[states.size() + i]);
    check_cancelled();
  }

  // `ports` are the subgraph's outputs that correspond.
  Arrays results(std::span<const Port> ports) {
    Arrays all = states;
    gathered_.resize(std::max(ports.size(), states.size()) - states.size());
    for (const Arrays& parts : gathered_) all.push_back(parts.empty() ? none_like(ports[all.size()]) : stacked(parts));
    return all;
  }

  Arrays states;

 private:
  static Array none_like(const Port& port) {
    if (port.type == 0) throw value_error("it takes no turn, and its graph does not say what '{}' is", port.name);
    Shape shape = port.shape.value_or(Shape{});
    std::ranges::replace(shape, -1, 0);
    shape.insert(shape.begin(), 0);
    return host_array(type_numbered(port.type).dtype, shape);
  }

  [[nodiscard]] Array stacked(const Arrays& parts) const {
    const ArrayView& first = parts[0].view;
    Shape shape = first.shape;
    shape.insert(shape.begin(), std::ssize(parts));
    Array all = new_result(*host_->device, first.dtype, shape, host_->options);
    for (std::int64_t i = 0; const Array& part : parts) {
      if (part.view.shape != first.shape || part.view.dtype != first.dtype)
        throw value_error("its turns give {} and then {}", bracketed(first.shape), bracketed(part.view.shape));
      void* place = slice(all.view, i++, 1).data;
      first.device == "cpu" ? void(std::ranges::copy(letters_in(part), static_cast<char*>(place)))
                            : host_->device->queue_copy(place, part.view.data, bytes_of(first), host_->options.stream);
    }
    return all;
  }

  const HostNode* host_;
  std::vector<Arrays> gathered_;
};

std::span<const Port> outputs_of_body(const Node& node) { return node.bodies().at(0)->outputs; }

Arrays run_loop(const HostNode& host) {
  const Stream stream = host.options.stream;
  if (host.inputs.size() < 2 || outputs_of_body(*host.node).empty()) throw value_error("it lacks its condition");
  const double count = host.inputs[0] ? number_in(*host.inputs[0], stream) : std::numeric_limits<double>::infinity();
  Array condition = host.inputs[1].value_or(array_of(1, DType::boolean));
  Turns turns(host, 2, host.inputs.size() - 2);
  for (std::int64_t turn = 0; static_cast<double>(turn) < count; ++turn) {
    if (host.inputs[1] && number_in(condition, stream) == 0) break;
    Arrays arguments{array_of(turn, DType::int64), condition};
    arguments.insert(arguments.end(), turns.states.begin(), turns.states.end());
    const Arrays results = host.run_subgraph("body", arguments);
    condition = results[0];
    turns.keep(std::span(results).subspan(1));
  }
  return turns.results(outputs_of_body(*host.node).subspan(1));
}

Arrays run_scan(const HostNode& host) {
  const std::size_t count = host.node->attributes.at("num_scan_inputs").integers[0];
  Turns turns(host, 0, host.inputs.size() - count);
  const Arrays scanned = Turns(host, turns.states.size(), count).states;
  for (const Array& array : scanned) {
    if (array.view.shape.empty() || array.view.shape[0] != scanned[0].view.shape[0])
      throw value_error("it cannot scan {} beside {}", bracketed(array.view.shape), bracketed(scanned[0].view.shape));
  }
  for (std::int64_t turn = 0; turn < scanned[0].view.shape[0]; ++turn) {
    Arrays arguments = turns.states;
    for (const Array& array : scanned) {
      ArrayView& view = arguments.emplace_back(Array{slice(array.view, turn, 1), nullptr}).view;
      view.shape.erase(view.shape.begin());
      view.strides.erase(view.strides.begin());
    }
    turns.keep(host.run_subgraph("body", arguments));
  }
  return turns.results(outputs_of_body(*host.node));
}

}  // namespace

bool HostNode::can_run(const Node& node) { return !node.bodies().empty() || rules().at(node.type).on_host; }

std::vector<Array> HostNode::run() const {
  if (const HostWork& work = rules().at(node->type).on_host) {
    Arrays copies;
    std::vector<std::optional<ArrayView>> views;
    for (const std::optional<Array>& input : inputs) {
      if (input) copies.push_back(on_host(input->view, options.stream));
      if (input && !is_dense(input->view)) copies.back() = dense_copy(copies.back().view);
      views.push_back(input ? std::optional(copies.back().view) : std::nullopt);
    }
    return work({*node}, views);
  }
  if (node->type == "Loop") return run_loop(*this);
  if (node->type == "Scan") return run_scan(*this);
  if (node->type != "If" || inputs.size() != 1 || !inputs[0]) throw value_error("it cannot run its graph in stages");
  return run_subgraph(number_in(*inputs[0], options.stream) != 0 ? "then_branch" : "else_branch", {});
}

}  // namespace bitlathe::graph::onnx
