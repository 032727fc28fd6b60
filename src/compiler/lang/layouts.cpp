// The layout algebra as kernels see it.
#include "base/layout/banks.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {

// T.layout(row=16, column=8, lane=[(0, 1), ...]): a number names an output, and a list of bases an input.
Object make_layout(Elaborator& e, Arguments& arguments) {
  std::vector<Layout::Input> inputs;
  std::vector<Layout::Output> outputs;
  for (const auto& [name, value] : std::exchange(arguments.keywords, {})) {
    if (!value.is<Tuple>()) {
      outputs.push_back({name, e.constant_integer(value)});
      continue;
    }
    inputs.push_back({name, {}});
    for (const Object& basis : e.items_of(value)) {
      Layout::Index& steps = inputs.back().bases.emplace_back();
      for (const Object& step : basis.is<Tuple>() ? e.items_of(basis) : Objects{basis})
        steps.push_back(e.constant_integer(step));
    }
  }
  return boxed(Layout(inputs, outputs));
}

Object layout_attribute(Elaborator& elaborator, const Shared<Layout>& layout, const std::string& name) {
  const auto method = [&](const auto& run) { return boxed(Builtin{name, run}); };
  if (name == "inputs" || name == "outputs") {
    Objects sizes;
    for (const Layout::Axis& axis : name == "inputs" ? layout->inputs() : layout->outputs())
      sizes.push_back(whole(axis.size()));
    return elaborator.tuple(std::move(sizes));
  }
  if (name == "inverse") return method([layout](Elaborator&, Arguments&) { return boxed(layout->inverse()); });
  if (name == "compose") {
    return method([layout](Elaborator& e, Arguments& arguments) {
      return boxed(layout->compose(e.expect<Layout>(arguments.next("inner"), "a layout")));
    });
  }
  if (name == "repeat") {
    return method([layout](Elaborator& e, Arguments& arguments) {
      const std::string input = e.expect<std::string>(arguments.next("input"), "an input's name");
      const std::string output = e.expect<std::string>(arguments.next("output"), "an output's name");
      return boxed(layout->repeat(input, output, e.constant_integer(arguments.next("count"))));
    });
  }
  throw elaborator.error("a layout has no attribute '{}'", name);
}

}  // namespace bitlathe::lang
