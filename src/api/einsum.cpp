#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "bitlathe/model.hpp"
#include "graph/executor.hpp"

namespace bitlathe {
namespace {

constexpr std::size_t most_programs = 32;
constexpr std::size_t most_operands = 32;

struct Contraction {
  Contraction(Device& device, std::string equation, std::vector<std::string> names)
      : executor({&device}),
        program{"", std::move(names), [spec = std::move(equation)](graph::Graph& graph, const auto& inputs) {
                  return std::vector{&graph::einsum(graph, spec, inputs)};
                }} {}

  graph::Executor executor;
  graph::Program program;
};

std::shared_ptr<Contraction> contraction_for(std::string_view equation, std::vector<std::string> names,
                                             Device& device) {
  using Key = std::tuple<std::string, std::size_t, Device*>;
  // Never destroyed, as a driver may be gone at exit. The latest come first.
  static auto& programs = *new std::list<std::pair<Key, std::shared_ptr<Contraction>>>;
  const Key key(equation, names.size(), &device);
  std::shared_ptr<Contraction> dropped;  // after the lock
  const std::unique_lock lock = lock_registries();
  const auto found = std::ranges::find_if(programs, [&](const auto& entry) { return entry.first == key; });
  if (found != programs.end()) {
    programs.splice(programs.begin(), programs, found);
    return found->second;
  }
  programs.emplace_front(key, std::make_shared<Contraction>(device, std::string(equation), std::move(names)));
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
  bool is_on_host = true;
  for (graph::Input& input : inputs) {
    const std::string& name = names.emplace_back(text("operand {}", names.size() + 1));
    if (auto* array = std::get_if<ArrayView>(&input)) {
      *array = checked(name, *array);
      is_on_host &= graph::is_on_host(name, *array, device);
    } else if (std::get<Weight>(input).device() != device.facts.name) {
      throw value_error("{} is on {}, but this runs on {}", name, std::get<Weight>(input).device(), device.facts.name);
    }
  }
  const std::shared_ptr<Contraction> contraction = contraction_for(equation, std::move(names), device);
  const std::lock_guard lock(contraction->executor.mutex);
  return contraction->executor.run(contraction->program, inputs, {stream, graph::home_for(is_on_host, device)})[0];
}

}  // namespace bitlathe
