// Subgraphs. A branch is inlined, with a plan for each condition. A loop is run by the host; see host_nodes.hpp.
#include <numeric>

#include "graph/onnx/rules/rules.hpp"
#include "graph/program.hpp"

namespace bitlathe::graph::onnx {
namespace {

Results branch(Operator& op) {
  return op.inlined(op.body(known_number(pinned(op.value(0))) != 0 ? "then_branch" : "else_branch"), {});
}

Results on_host(Operator& op) { throw NeedsCut{0, op.node.name}; }

// Between a scanned tensor and what the host takes: one with that axis first, and in the order of the turns.
Rule scan_side(std::string_view type, bool is_input) {
  return {type, "axis reverse", [=](Operator& op) -> Results {
            const int axis = op.axis({});
            const auto [from, to] = is_input ? std::pair(axis, 0) : std::pair(0, axis);
            const Size turns = op[0].shape[from];
            const Sizes shape = spliced(spliced(op[0].shape, from, from + 1), to, to, {turns});
            return op.graph.compute(op[0].dtype, shape, [&, from = from, to = to](const Exprs& index) {
              const Expr turn = op.flag("reverse") ? whole(turns - 1) - index[to] : index[to];
              return op[0](spliced(spliced(index, to, to + 1), from, from, {turn}));
            });
          }};
}

std::vector<Node> with_plain_scan(Node scan) {
  const auto setting = [&](const std::string& name, std::size_t i) -> std::int64_t {
    const auto found = scan.attributes.find(name);
    return found != scan.attributes.end() && i < found->second.integers.size() ? found->second.integers[i] : 0;
  };
  const std::int64_t scanned = setting("num_scan_inputs", 0);
  const std::int64_t states = std::ssize(scan.inputs) - scanned;
  if (scan.opset < 9) return {{"Scan before opset 9", scan.inputs, scan.outputs}};
  if (scanned < 1 || states < 0) throw value_error("'{}' cannot scan {} of its inputs", scan.name, scanned);
  std::vector<Node> nodes;
  for (const std::string side : {"input", "output"}) {
    std::vector<std::string>& names = side == "input" ? scan.inputs : scan.outputs;
    for (std::int64_t i = states; i < std::ssize(names); ++i) {
      const std::int64_t axis = setting(text("scan_{}_axes", side), i - states);
      const std::int64_t reverse = setting(text("scan_{}_directions", side), i - states);
      if (axis == 0 && reverse == 0) continue;
      const std::string inner = text("{}#{} {}", join(scan.outputs, " "), side, i);
      Node& node = nodes.emplace_back(Node{"Scan#" + side, {std::exchange(names[i], inner)}, {inner}, {}, scan.name});
      if (side == "output") std::swap(node.inputs, node.outputs);
      node.attributes = {{"axis", attribute_of({"", axis})}, {"reverse", attribute_of({"", reverse})}};
    }
  }
  nodes.push_back(std::move(scan));
  return nodes;
}

}  // namespace

std::vector<Rule> control_rules() {
  return {
      {"If", "then_branch else_branch", branch},
      {"Loop", "body", on_host},
      {"Scan", "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
       on_host, with_plain_scan},
      scan_side("Scan#input", true),
      scan_side("Scan#output", false),
  };
}

}  // namespace bitlathe::graph::onnx
