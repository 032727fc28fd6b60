#include "graph/onnx/import.hpp"

#include <algorithm>
#include <set>

#include "graph/fold.hpp"
#include "graph/onnx/operator.hpp"
#include "graph/program.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t trial_extent = 2;

// What the table says against a node, without looking at its inputs.
std::vector<std::string> refusals_of(const Node& node) {
  const auto rule = rules().find(node.type);
  if (rule == rules().end()) return {text("the operator {}", node.type)};
  if (node.opset < 1 && node.type.find_first_of(".#") == std::string::npos) return {"operators of ONNX with no opset"};
  const std::set<std::string_view> redefined{"BatchNormalization", "Dropout", "PRelu",
                                             "Tile"};  // with no new attribute
  if (node.opset < 7 && redefined.contains(node.type)) return {text("{} before opset 7", node.type)};
  std::vector<std::string> refusals;
  const std::string known = text(" {} ", rule->second.attributes);
  for (const auto& [name, attribute] : node.attributes) {
    if (known.find(text(" {} ", name)) != std::string::npos) continue;
    const std::size_t start = known.find(text(" {}=", name));
    if (start == std::string::npos) {
      refusals.push_back(text("the attribute '{}' of {}", name, node.operator_name()));
      continue;
    }
    const std::size_t first = start + name.size() + 2;
    const std::string choices = text("|{}|", known.substr(first, known.find(' ', first) - first));
    const std::string value =
        attribute.integers.size() == 1 ? std::to_string(attribute.integers[0]) : join(attribute.words, ",");
    if (choices.find(text("|{}|", value)) == std::string::npos)
      refusals.push_back(text("{} with {} = {}", node.operator_name(), name, value));
  }
  return refusals;
}

class Importer {
 public:
  Importer(const File& file, Graph& graph) : file_(&file), graph_(&graph) {}

  // A constant is imported when it is first asked for. Chains of them can be long, so this does not recurse.
  Tensor* named(const std::string& name) {
    std::set<std::size_t> missing;
    for (std::vector waiting{name}; !waiting.empty();) {
      const std::string next = std::move(waiting.back());
      waiting.pop_back();
      const auto maker = file_->makers.find(next);
      if (maker != file_->makers.end() && !tensors.contains(next) && missing.insert(maker->second).second)
        std::ranges::copy(file_->constants[maker->second].uses(), std::back_inserter(waiting));
    }
    for (const std::size_t number : missing) add(file_->constants[number]);
    if (const auto data = file_->initializers.find(name); data != file_->initializers.end() && !tensors.contains(name))
      tensors[name] = &constant_from(*graph_, data->second, name);
    return tensors[name];
  }

  // Its outputs are null if an earlier node has failed to make one of its inputs.
  void add(const Node& node) {
    const auto outer = std::exchange(graph_->current_operator, {});
    for (const std::string& name : node.outputs) tensors[name] = nullptr;
    if (!std::ranges::all_of(node.uses(), std::bind_front(&Importer::named, this))) return;
    std::vector<Tensor*> inputs;
    for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? nullptr : named(name));
    graph_->current_operator = {{count_++, node.operator_name()}};
    Operator given{{node}, *graph_, inputs, std::bind_front(&Importer::add_body, this)};
    try {
      keep(node, rules().at(node.type).import(given).tensors);
    } catch (const Error& error) {
      throw is_trial ? error : at_node(node, error);
    }
    graph_->current_operator = outer;
  }

  std::map<std::string, Tensor*> tensors;
  bool is_trial = false;

 private:
  void keep(const Node& node, const std::vector<Tensor*>& results) {
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= results.size() || results[i] == nullptr) throw type_error("its output {} is not supported", i);
      tensors[node.outputs[i]] = results[i];
      if (results[i]->name.empty()) results[i]->name = node.outputs[i];
    }
  }

  std::vector<Tensor*> add_body(const Body& body, const std::vector<Tensor*>& inputs) {
    if (inputs.size() != body.inputs.size())
      throw value_error("its graph takes {} inputs, not {}", body.inputs.size(), inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) tensors[body.inputs[i].name] = inputs[i];
    for (const Node& node : body.nodes) add(node);
    std::vector<Tensor*> outputs;
    for (const Port& port : body.outputs) outputs.push_back(named(port.name));
    return outputs;
  }

  const File* file_;
  Graph* graph_;
  int count_ = 0;
};

// A trial finds the types that operators are given. Its shapes may not suit each other, where the model leaves them
// open.
void try_nodes(Importer& importer, const std::vector<Node>& nodes, std::map<std::string, int>& refusals) {
  for (const Node& node : nodes) try {
      for (const Body* body : node.bodies()) try_nodes(importer, body->nodes, refusals);
      for (const std::string& name : node.outputs) importer.tensors[name] = nullptr;
      const std::vector<std::string> reasons = refusals_of(node);
      for (const std::string& refusal : reasons) ++refusals[refusal];
      if (reasons.empty() && node.bodies().empty()) importer.add(node);
    } catch (const NeedsValues&) {
      continue;  // what follows from it is checked at the first run
    } catch (const NeedsCut&) {
      continue;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::type) ++refusals[text("{}: {}", node.operator_name(), error.what())];
    }
}

DType port_type(const Port& port) {
  const Type type = type_numbered(port.type);
  if (type.bits != 0) throw type_error("integers of {} bits are supported only within a model", type.bits);
  return type.dtype;
}

}  // namespace

std::vector<std::string> supported_operators() {
  std::vector<std::string> names;
  for (const auto& [type, rule] : rules()) {
    if (type.find('#') == std::string_view::npos) names.emplace_back(type);
  }
  return names;
}

Error at_node(const Node& node, const Error& error) {
  return {error.kind(), text("{} '{}': {}", node.operator_name(), node.name, error.what())};
}

void check(const File& file) {
  std::map<std::string, int> refusals;
  if (file.opset > newest_opset) ++refusals[text("opset {}; the newest is {}", file.opset, newest_opset)];
  Graph graph;
  Importer importer(file, graph);
  importer.is_trial = true;
  importer.tensors[random_input] = &graph.add({Tensor::Role::input, DType::int64, {2}});
  for (const Port& port : file.inputs) try {
      Tensor input{Tensor::Role::input, port_type(port), sizes_of(port.shape.value_or(Shape{}))};
      std::ranges::replace(input.shape, -1, trial_extent);
      if (port.shape) importer.tensors[port.name] = &graph.add(input);
    } catch (const Error& error) {
      ++refusals[text("the input '{}': {}", port.name, error.what())];
    }
  for (const auto* nodes : {&file.constants, &file.nodes}) try_nodes(importer, *nodes, refusals);
  for (const Port& port : file.outputs) try {
      if (port.type != 0) port_type(port);
    } catch (const Error& error) {
      ++refusals[text("the output '{}': {}", port.name, error.what())];
    }
  const auto line = [](const auto& entry) {
    return text("\n  {}{}", entry.first, entry.second > 1 ? text(" ({} times)", entry.second) : "");
  };
  if (!refusals.empty()) throw value_error("this model needs what is not supported:{}", join(refusals, "", line));
}

Array constant_named(const File& file, const std::string& name) {
  Graph graph;
  return values_of(*Importer(file, graph).named(name));
}

std::vector<Tensor*> import(const File& file, const Excerpt& excerpt, Graph& graph,
                            const std::vector<Tensor*>& inputs) {
  Importer importer(file, graph);
  for (std::size_t i = 0; i < inputs.size(); ++i) importer.tensors[excerpt.inputs[i]] = inputs[i];
  for (std::size_t i = 0; i < excerpt.nodes.size(); ++i) try {
      importer.add(excerpt.nodes[i]);
    } catch (const NeedsValues& need) {
      throw NeedsValues{need.tensor, i};
    } catch (const NeedsCut& need) {
      throw NeedsCut{i, need.name};
    }
  std::vector<Tensor*> outputs;
  for (const std::string& name : excerpt.outputs) outputs.push_back(importer.named(name));
  return outputs;
}

}  // namespace bitlathe::graph::onnx
