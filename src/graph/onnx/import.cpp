#include "graph/onnx/import.hpp"

#include <algorithm>
#include <set>

#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t newest_opset = 29;
constexpr std::int64_t trial_extent = 2;

const std::map<std::string_view, Rule>& rules() {
  static const auto all = [] {
    std::map<std::string_view, Rule> table;
    for (const auto& part : {elementwise_rules, shape_rules, indexing_rules, reduction_rules, product_rules,
                             window_rules, quantization_rules}) {
      for (const Rule& rule : part()) table.emplace(rule.type, rule);
    }
    return table;
  }();
  return all;
}

// What the table says against a node, without looking at its inputs.
std::vector<std::string> refusals_of(const Node& node, std::int64_t opset) {
  const auto rule = rules().find(node.type);
  if (rule == rules().end()) return {text("the operator {}", node.type)};
  const std::set<std::string_view> redefined{"BatchNormalization", "Dropout", "PRelu",
                                             "Tile"};  // with no new attribute
  if (opset < 7 && redefined.contains(node.type)) return {text("{} before opset 7", node.type)};
  std::vector<std::string> refusals;
  const std::string known = text(" {} ", rule->second.attributes);
  for (const auto& [name, attribute] : node.attributes) {
    if (known.find(text(" {} ", name)) != std::string::npos) continue;
    const std::size_t start = known.find(text(" {}=", name));
    if (start == std::string::npos) {
      refusals.push_back(text("the attribute '{}' of {}", name, node.type));
      continue;
    }
    const std::size_t first = start + name.size() + 2;
    const std::string choices = text("|{}|", known.substr(first, known.find(' ', first) - first));
    const std::string value = attribute.integers.size() == 1 ? std::to_string(attribute.integers[0]) : attribute.word;
    if (choices.find(text("|{}|", value)) == std::string::npos)
      refusals.push_back(text("{} with {} = {}", node.type, name, value));
  }
  return refusals;
}

class Importer {
 public:
  Importer(const File& file, Graph& graph) : file_(&file), graph_(&graph) {
    for (const Data& data : file.initializers) initializers_[data.name] = &data;
    for (const Port& port : file.outputs) used_.insert(port.name);
    for (const Node& node : file.nodes) used_.insert(node.inputs.begin(), node.inputs.end());
  }

  // Null for what an earlier node failed to make.
  Tensor* named(const std::string& name) {
    if (const auto data = initializers_.find(name); data != initializers_.end() && !tensors.contains(name))
      tensors[name] = &constant_from(*graph_, *data->second, name);
    return tensors.contains(name) ? tensors[name] : nullptr;
  }

  void add(const Node& node) {
    std::vector<Tensor*> inputs;
    graph_->current_operator.clear();
    for (const std::string& name : node.inputs) {
      if (inputs.emplace_back(name.empty() ? nullptr : named(name)) == nullptr && !name.empty()) return;
    }
    graph_->current_operator = {{&node - file_->nodes.data(), node.type}};
    Operator given(*graph_, node, file_->opset, inputs);
    const std::vector<Tensor*> results = rules().at(node.type).import(given).tensors;
    graph_->current_operator.clear();
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty() || !used_.contains(node.outputs[i])) continue;
      if (i >= results.size()) throw type_error("its output {} is not supported", i);
      tensors[node.outputs[i]] = results[i];
      if (results[i]->name.empty()) results[i]->name = node.outputs[i];
    }
  }

  std::map<std::string, Tensor*> tensors;

 private:
  const File* file_;
  Graph* graph_;
  std::map<std::string, const Data*> initializers_;
  std::set<std::string> used_;
};

Error at_node(const Node& node, const Error& error) {
  return {error.kind(), text("{} '{}': {}", node.type, node.name.empty() ? node.outputs[0] : node.name, error.what())};
}

DType port_type(const Port& port) {
  const Type type = type_numbered(port.type);
  if (type.bits != 0) throw type_error("integers of {} bits are supported only within a model", type.bits);
  return type.dtype;
}

}  // namespace

std::vector<std::string> supported_operators() {
  std::vector<std::string> names;
  for (const auto& [type, rule] : rules()) names.emplace_back(type);
  return names;
}

// A trial finds the types that operators are given. Its shapes may not suit each other, where the model leaves them
// open.
void check(const File& file) {
  std::map<std::string, int> refusals;
  if (file.opset < 1 || file.opset > newest_opset)
    ++refusals[text("opset {}; the newest is {}", file.opset, newest_opset)];
  Graph graph;
  Importer importer(file, graph);
  bool is_fixed = true;
  for (const Port& port : file.inputs) try {
      Tensor input{.role = Tensor::Role::input, .dtype = port_type(port), .shape = port.shape.value_or(Shape{})};
      is_fixed &= port.shape && std::ranges::count(input.shape, -1) == 0;
      std::ranges::replace(input.shape, -1, trial_extent);
      if (port.shape) importer.tensors[port.name] = &graph.add(input);
    } catch (const Error& error) {
      ++refusals[text("the input '{}': {}", port.name, error.what())];
    }
  std::optional<Error> fault;
  for (const Node& node : file.nodes) try {
      const std::vector<std::string> reasons = refusals_of(node, file.opset);
      for (const std::string& refusal : reasons) ++refusals[refusal];
      if (reasons.empty()) importer.add(node);
    } catch (const NeedsValues&) {
      continue;  // what follows from it is checked at the first run
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::type) ++refusals[text("{}: {}", node.type, error.what())];
      if (is_fixed && !fault) fault = at_node(node, error);
    }
  for (const Port& port : file.outputs) try {
      if (port.type != 0) port_type(port);
    } catch (const Error& error) {
      ++refusals[text("the output '{}': {}", port.name, error.what())];
    }
  const auto line = [](const auto& entry) {
    return text("\n  {}{}", entry.first, entry.second > 1 ? text(" ({} times)", entry.second) : "");
  };
  if (!refusals.empty()) throw value_error("this model needs what is not supported:{}", join(refusals, "", line));
  if (fault) throw Error(*fault);
}

std::vector<Tensor*> import(const File& file, Graph& graph, const std::vector<Tensor*>& inputs) {
  Importer importer(file, graph);
  for (std::size_t i = 0; i < inputs.size(); ++i) importer.tensors[file.inputs[i].name] = inputs[i];
  for (const Node& node : file.nodes) try {
      importer.add(node);
    } catch (const Error& error) {
      throw at_node(node, error);
    }
  std::vector<Tensor*> outputs;
  for (const Port& port : file.outputs) outputs.push_back(importer.named(port.name));
  return outputs;
}

}  // namespace bitlathe::graph::onnx
