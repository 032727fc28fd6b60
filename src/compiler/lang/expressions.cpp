#include <algorithm>
#include <charconv>

#include "base/support/cancellation.hpp"
#include "base/support/integers.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Node::Kind;

constexpr int max_depth = 600;
constexpr std::int64_t max_steps = 10'000'000;

Object slice(Elaborator& e, const Object& object, const Node& bounds) {
  if (!object.is<Tuple>() && !object.is<ir::Value>())
    throw e.error("only tuples and vectors can be sliced, not {}", e.describe(object));
  const Objects items = e.items_of(object);
  const auto count = std::ssize(items);
  const auto bound = [&](const Node& node, std::int64_t otherwise) {
    const std::int64_t given = node.present() ? e.constant_integer(e.evaluate(node)) : otherwise;
    return std::clamp<std::int64_t>(given < 0 ? given + count : given, 0, count);
  };
  const std::int64_t begin = bound(bounds[0], 0);
  const std::int64_t end = std::max(begin, bound(bounds[1], count));
  Object part = e.tuple({items.begin() + begin, items.begin() + end});
  if (object.is<Tuple>()) return part;
  return e.call(e.subscript({e.type_of(object).scalar()}, whole(end - begin)), {part});
}

}  // namespace

Elaborator::Visit::Visit(Elaborator& elaborator, const Node& node)
    : elaborator_(&elaborator), outer_offset_(elaborator.builder.where.offset) {
  if (!elaborator.speaks_for_caller_) elaborator.builder.where.offset = node.offset;
  if (elaborator.steps_ % 1024 == 0) check_cancelled();
  if (++elaborator.depth_ > max_depth)
    throw elaborator.error("calls and expressions are nested more than {} deep", max_depth);
  if (++elaborator.steps_ > max_steps)
    throw elaborator.error("compiling takes more than {} steps; unroll less", max_steps);
}

Elaborator::Visit::~Visit() {
  --elaborator_->depth_;
  elaborator_->builder.where.offset = outer_offset_;
}

const Object* Elaborator::find(std::string_view name) const {
  for (const Scope* scope = scope_; scope != nullptr; scope = scope->parent) {
    if (const auto found = scope->names.find(name); found != scope->names.end()) return &found->second;
  }
  return nullptr;
}

Object Elaborator::number(const Node& node) {
  std::string digits = normalized(node.text);
  std::erase(digits, '_');
  for (const auto& [prefix, base] : {std::pair("0x", 16), {"0o", 8}, {"0b", 2}, {"", 10}}) {
    if (!digits.starts_with(prefix)) continue;
    if (const auto integer = parse_integer(std::string_view(digits).substr(base == 10 ? 0 : 2), base))
      return whole(*integer);
  }
  double real = 0;
  const auto [stop, status] = std::from_chars(digits.data(), digits.data() + digits.size(), real);
  if (status != std::errc() || *stop != '\0' || digits.find_first_of(".e") == std::string::npos) {
    throw error("'{}' is not a number that fits in 64 bits", node.text);
  }
  return {real};
}

Object Elaborator::logical(const Node& node) {
  const Object left = evaluate(node[0]);
  const std::function<Object()> first = [&] { return Object(left); };
  const std::function<Object()> second = [&] { return evaluate(node[1]); };
  return node.text == "and" ? choose(left, second, first) : choose(left, first, second);
}

void Elaborator::comprehend(const Node& node, std::size_t clause, Objects& items) {
  if (clause == node.children.size()) {
    items.push_back(evaluate(node[0]));
    return;
  }
  const Visit visit(*this, node[clause]);
  for (const Object& item : items_of(evaluate(node[clause][1]))) {
    assign(node[clause][0], item);
    const Node& filter = node[clause][2];
    if (filter.present() && !expect<bool>(truth(evaluate(filter)), "a condition that is known while compiling"))
      continue;
    comprehend(node, clause + 1, items);
  }
}

// As `evaluate`, but a tensor's element is left where it is.
Object Elaborator::evaluate_place(const Node& node) {
  if (node.kind != Kind::subscript) return evaluate(node);
  const Visit visit(*this, node);
  const Object object = evaluate(node[0]);
  const bool has_slices =
      node[1].kind == Kind::slice ||
      (node[1].kind == Kind::tuple && std::ranges::count(node[1].children, Kind::slice, &Node::kind) > 0);
  if (has_slices && object.is<Tensor>()) return window(*object.get<Tensor>(), node[1]);
  if (node[1].kind == Kind::slice) return slice(*this, object, node[1]);
  const Object index = evaluate(node[1]);
  return object.is<Tensor>() ? locate(std::get<Shared<Tensor>>(object.held), index) : subscript(object, index);
}

Object Elaborator::evaluate(const Node& node) {
  const Visit visit(*this, node);
  switch (node.kind) {
    case Kind::absent: return {};
    case Kind::number: return number(node);
    case Kind::string: return {node.text};
    case Kind::attribute: return attribute(evaluate(node[0]), node.text);
    case Kind::call: return call(node);
    case Kind::unary: return unary(node.text, evaluate(node[0]));
    case Kind::conditional:
      return choose(evaluate(node[0]), [&] { return evaluate(node[1]); }, [&] { return evaluate(node[2]); });
    case Kind::name: {
      const Object* found = find(node.text);
      if (found == nullptr) throw error("the name '{}' is not defined", node.text);
      return usable(node.text, *found);
    }
    case Kind::tuple: {
      Objects items;
      for (const Node& child : node.children) items.push_back(evaluate(child));
      return tuple(std::move(items));
    }
    case Kind::subscript: {
      const Object found = evaluate_place(node);
      const Place* place = found.get<Place>();
      if (place != nullptr && place->tensor && place->tensor->format) return call_library("formats", "read", {found});
      return place != nullptr ? Object{builder.load(address(*place))} : found;
    }
    case Kind::binary: {
      if (node.text == "and" || node.text == "or") return logical(node);
      const Object left = evaluate(node[0]);
      return binary(node.text, left, evaluate(node[1]));
    }
    case Kind::comprehension: {
      Objects items;
      Scope* outer = std::exchange(scope_, &new_scope(Scope::Kind::call, "", scope_));
      comprehend(node, 1, items);
      scope_ = outer;
      return tuple(std::move(items));
    }
    default: throw error("only tuples and vectors can be sliced");
  }
}

}  // namespace bitlathe::lang
