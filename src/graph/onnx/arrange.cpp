#include "graph/onnx/arrange.hpp"

#include <algorithm>
#include <set>

#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr int from_outside = -1;

void expand_nodes(Body& body) {
  for (Node& node : std::exchange(body.nodes, {})) {
    const auto rule = rules().find(node.type);
    if (node.type.find('#') != std::string::npos) throw value_error("it has an operator called '{}'", node.type);
    for (Body* inner : node.bodies()) expand_nodes(*inner);
    if (rule == rules().end() || !rule->second.expand) {
      body.nodes.push_back(std::move(node));
    } else {
      std::ranges::move(rule->second.expand(std::move(node)), std::back_inserter(body.nodes));
    }
  }
}

// Returns the names that it takes from outside.
std::set<std::string> sort_nodes(Body& body, const File& file) {
  std::map<std::string, int> makers;
  std::erase_if(body.inputs, [&](const Port& port) {
    return file.is_constant(port.name) || !makers.emplace(port.name, from_outside).second;
  });
  std::vector<std::vector<std::string>> uses;
  for (Node& node : body.nodes) {
    for (Body* inner : node.bodies()) std::ranges::copy(sort_nodes(*inner, file), std::back_inserter(node.captures));
    for (const std::string& name : node.outputs) {
      if (!name.empty() && (file.is_constant(name) || !makers.emplace(name, std::ssize(uses)).second))
        throw value_error("it defines '{}' twice", name);
    }
    uses.push_back(node.uses());
  }
  enum class State : std::uint8_t { unseen, open, done };
  std::vector<State> states(body.nodes.size());
  std::vector<std::pair<int, std::size_t>> path;  // a node, and how many of its uses have been followed
  std::set<std::string> used;
  const auto follow = [&](const std::string& name) {
    const auto found = makers.find(*used.insert(name).first);
    if (found == makers.end() || found->second == from_outside || states[found->second] == State::done) return;
    if (states[found->second] == State::open) throw value_error("it has a cycle: '{}' is made from itself", name);
    states[path.emplace_back(found->second, 0).first] = State::open;
  };
  std::vector<Node> sorted;
  for (const Port& output : body.outputs) {
    for (follow(output.name); !path.empty();) {
      const int node = path.back().first;
      if (const std::size_t next = path.back().second++; next < uses[node].size()) {
        follow(uses[node][next]);
        continue;
      }
      states[node] = State::done;
      sorted.push_back(std::move(body.nodes[node]));
      path.pop_back();
    }
  }
  for (Node& node : body.nodes = std::move(sorted))
    std::ranges::replace_if(node.outputs, [&](const std::string& name) { return !used.contains(name); }, "");
  std::erase_if(used, [&](const std::string& name) { return makers.contains(name) || file.is_constant(name); });
  return used;
}

void hoist_constants(Body& body, File& file) {
  const auto is_constant = std::bind_front(&File::is_constant, &file);
  for (Node& node : std::exchange(body.nodes, {})) {
    for (Body* inner : node.bodies()) hoist_constants(*inner, file);
    if (!node.bodies().empty() || !std::ranges::all_of(node.uses(), is_constant)) {
      body.nodes.push_back(std::move(node));
      continue;
    }
    for (const std::string& name : node.outputs) {
      if (!name.empty()) file.makers[name] = file.constants.size();
    }
    file.constants.push_back(std::move(node));
  }
}

}  // namespace

void arrange(File& file) {
  expand_nodes(file);
  for (const std::string& name : sort_nodes(file, file)) {
    if (name != random_input) throw value_error("it uses '{}', but nothing defines that", name);
  }
  hoist_constants(file, file);
}

}  // namespace bitlathe::graph::onnx
