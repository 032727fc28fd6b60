// The part of Python's own builtins that kernels have.
#include <algorithm>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

Object extreme(Elaborator& e, Arguments& arguments, std::string_view word) {
  Objects items = arguments.rest();
  if (items.size() == 1) items = e.items_of(items[0]);
  if (items.empty()) throw e.error("{} needs at least one number", word);
  for (std::size_t i = 1; i < items.size(); ++i) items[0] = e.binary(word, items[0], items[i]);
  return items[0];
}

Object sum(Elaborator& e, Arguments& arguments) {
  const Objects items = e.items_of(arguments.next("items"));
  std::optional<Object> total = arguments.optional("start");
  for (const Object& item : items) total = total ? e.binary("+", *total, item) : item;
  return total.value_or(whole(0));
}

Object absolute(Elaborator& e, Arguments& arguments) {
  return e.map({arguments.next("number")}, [&](const Objects& given) {
    const Object& number = given[0];
    return is_unsigned_integer(e.type_of(number).dtype) ? number
                                                        : e.binary("max", number, e.binary("-", whole(0), number));
  });
}

Object length(Elaborator& e, Arguments& arguments) {
  const Object items = arguments.next("items");
  if (const auto* tensor = items.get<Tensor>()) return tensor->shape[0];
  if (std::optional<Object> count = e.call_special(items, "__len__")) return *count;
  return whole(items.is<ir::Value>() ? e.type_of(items).lanes : std::ssize(e.items_of(items)));
}

Object enumerate(Elaborator& e, Arguments& arguments) {
  Objects pairs;
  for (const Object& item : e.items_of(arguments.next("items")))
    pairs.push_back(e.tuple({whole(std::ssize(pairs)), item}));
  return e.tuple(std::move(pairs));
}

Object zip(Elaborator& e, Arguments& arguments) {
  std::vector<Objects> rows(
      e.items_of(arguments.positional.empty() ? arguments.next("first") : arguments.positional[0]).size());
  for (const Object& given : arguments.rest()) {
    const Objects items = e.items_of(given);
    if (items.size() != rows.size()) throw e.error("zip is given {} and {} items", rows.size(), items.size());
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i].push_back(items[i]);
  }
  Objects tuples;
  for (Objects& row : rows) tuples.push_back(e.tuple(std::move(row)));
  return e.tuple(std::move(tuples));
}

}  // namespace

Object make_range(Elaborator& e, Arguments& arguments) {
  const Objects bounds = arguments.rest();
  if (bounds.empty() || bounds.size() > 3) throw e.error("a range takes 1 to 3 arguments, not {}", bounds.size());
  if (bounds.size() == 1) return boxed(Range{whole(0), bounds[0]});
  if (bounds.size() == 3 && bounds[2].is<ir::Value>()) {
    const Object turns = e.unary("-", e.binary("//", e.binary("-", bounds[0], bounds[1]), bounds[2]));
    return boxed(Range{.begin = whole(0), .end = turns, .first_and_step = {{bounds[0], bounds[2]}}});
  }
  const std::int64_t step = bounds.size() == 3 ? e.constant_integer(bounds[2]) : 1;
  if (step == 0) throw e.error("a range cannot have a step of 0");
  return boxed(Range{bounds[0], bounds[1], step});
}

void add_builtin(Scope& scope, const std::string& name, std::function<Object(Elaborator&, Arguments&)> run,
                 bool takes_place) {
  scope.names[name] = boxed(Builtin{name, std::move(run), takes_place});
}

void add_python_builtins(Scope& scope) {
  scope.names = {{"None", {}}, {"True", {true}}, {"False", {false}}};
  scope.names["int"] = {ir::Type{DType::int64}};
  scope.names["float"] = {ir::Type{DType::float32}};
  scope.names["bool"] = {ir::Type{DType::boolean}};
  add_builtin(scope, "abs", absolute);
  add_builtin(scope, "enumerate", enumerate);
  add_builtin(scope, "len", length);
  add_builtin(scope, "max", [](Elaborator& e, Arguments& arguments) { return extreme(e, arguments, "max"); });
  add_builtin(scope, "min", [](Elaborator& e, Arguments& arguments) { return extreme(e, arguments, "min"); });
  add_builtin(scope, "print", print);
  add_builtin(scope, "range", make_range);
  add_builtin(scope, "sum", sum);
  add_builtin(scope, "tuple",
              [](Elaborator& e, Arguments& arguments) { return e.tuple(e.items_of(arguments.next("items"))); });
  add_builtin(scope, "zip", zip);
}

}  // namespace bitlathe::lang
