#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "bitlathe/model.hpp"
#include "graph/program.hpp"

namespace bitlathe {
namespace {

constexpr std::size_t most_programs = 32;
constexpr std::size_t most_operands = 32;

std::shared_ptr<graph::Program> program_for(std::string_view equation, std::vector<std::string> names, Device& device) {
  using Key = std::tuple<std::string, std::size_t, Device*>;
  // Never destroyed, as a driver may be gone at exit. The latest come first.
  static auto& programs = *new std::list<std::pair<Key, std::shared_ptr<graph::Program>>>;
  const Key key(equation, names.size(), &device);
  std::shared_ptr<graph::Program> dropped;  // after the lock
  const std::unique_lock lock = lock_registries();
  const auto found = std::ranges::find_if(programs, [&](const auto& entry) { return entry.first == key; });
  if (found != programs.end()) {
    programs.splice(programs.begin(), programs, found);
    return found->second;
  }
  const auto build = [spec = std::string(equation)](graph::Graph& graph, const std::vector<graph::Tensor*>& inputs) {
    return std::vector{&graph::einsum(graph, spec, inputs)};
  };
  programs.emplace_front(key, std::make_shared<graph::Program>(graph::Settings{&device}, std::move(names), build));
  if (programs.size() > most_programs) {
    dropped = programs.back().second;
    programs.pop_back();
  }
  return programs.front().second;
}

}  // namespace

Array einsum(std::string_view equation, const std::vector<graph::Input>& operands, std::string_view wanted,
             Stream stream) {
  if (operands.empty() || operands.size() > most_operands)
    throw value_error("einsum takes 1 to {} operands, not {}", most_operands, operands.size());
  const auto first =
      std::ranges::find_if(operands, [](const graph::Input& one) { return std::holds_alternative<Weight>(one); });
  Device& device = device_named(!wanted.empty()           ? std::string(wanted)
                                : first != operands.end() ? std::get<Weight>(*first).device()
                                                          : std::get<ArrayView>(operands[0]).device);
  std::vector<graph::Input> inputs = operands;
  std::vector<std::string> names;
  for (graph::Input& input : inputs) {
    const std::string& name = names.emplace_back(text("operand {}", names.size() + 1));
    if (auto* array = std::get_if<ArrayView>(&input)) {
      *array = checked(name, *array);
    } else if (std::get<Weight>(input).device() != device.facts.name) {
      throw value_error("{} is on {}, but this runs on {}", name, std::get<Weight>(input).device(), device.facts.name);
    }
  }
  return program_for(equation, std::move(names), device)->run(inputs, stream)[0];
}

}  // namespace bitlathe
