// Loops and branches. Those whose course is known are followed while compiling. In the others, a name that changes
// lives in a cell of local memory, which the target's compiler turns back into a register. The cell of a tile in
// registers is another such tile.
#include <algorithm>
#include <functional>
#include <ranges>
#include <set>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Node::Kind;
using ir::OpCode;

void collect_targets(const Node& node, std::set<std::string>& names) {
  if (node.kind == Kind::name) names.insert(node.text);
  if (node.kind != Kind::tuple) return;
  for (const Node& child : node.children) collect_targets(child, names);
}

// `a += b` changes a tile in place, and so sets no name.
void collect_assigned(const Elaborator& e, const Node& node, std::set<std::string>& names) {
  if (node.kind == Kind::function || node.kind == Kind::class_) {
    names.insert(node.text);
    return;
  }
  const Object* updated = node.kind == Kind::update ? e.find(node[0].text) : nullptr;
  if (node.kind == Kind::assign || node.kind == Kind::for_loop || (updated != nullptr && !updated->is<Tensor>()))
    collect_targets(node[0], names);
  for (const Node& child : node.children) collect_assigned(e, child, names);
}

bool may_return(const Node& node) {
  if (node.kind == Kind::block || node.kind == Kind::branch) return std::ranges::any_of(node.children, may_return);
  return node.kind == Kind::leave && node.text == "return";
}

std::string type_in_words(const Elaborator& e, const Object& object) {
  const Tensor* tile = object.get<Tensor>();
  if (tile == nullptr) return e.describe(object);
  return text("a tile of {} with the shape {}", e.builder.type(tile->pointer).scalar().to_string(),
              e.describe(e.tuple(tile->shape)));
}

// Whether the objects are numbers, tiles in registers of one type, or tuples of those, of one shape.
bool alike(const Elaborator& e, const Object& a, const Object& b) {
  if (e.is_fragment(a) && e.is_fragment(b)) {
    const auto [first, second] = std::pair(a.get<Tensor>(), b.get<Tensor>());
    return first->shape == second->shape && e.builder.type(first->pointer) == e.builder.type(second->pointer);
  }
  if (!a.is<Tuple>() || !b.is<Tuple>()) return a.is_number() && b.is_number();
  return std::ranges::equal(a.get<Tuple>()->items, b.get<Tuple>()->items, std::bind_front(alike, std::cref(e)));
}

bool has_tile(const Object& object) {
  return object.is<Tuple>() ? std::ranges::any_of(object.get<Tuple>()->items, has_tile) : object.is<Tensor>();
}

// A cell that can hold either.
Object new_cell(Elaborator& e, const Object& a, const Object& b) {
  const Tensor* tile = a.get<Tensor>();
  if (tile == nullptr) return {e.builder.allocate(e.common_type(a, b).in(ir::Space::local), 1)};
  Object cell = e.allocate(ir::Space::fragment, e.tuple(tile->shape), e.builder.type(tile->pointer).scalar());
  e.kernel.tile(cell.get<Tensor>()->pointer).spread = e.kernel.tile(tile->pointer).spread;
  if (const auto dense = e.dense_shapes.find(tile->pointer); dense != e.dense_shapes.end())
    e.dense_shapes[cell.get<Tensor>()->pointer] = dense->second;
  return cell;
}

void set_cell(Elaborator& e, const Object& cell, const Object& value) {
  if (const auto* pointer = cell.get<ir::Value>()) {
    e.builder.store(*pointer, e.convert(value, e.builder.type(*pointer).in(ir::Space::value)));
  } else if (cell.get<Tensor>()->pointer != value.get<Tensor>()->pointer) {
    ir::Region copying = e.builder.region([&] { e.call_library("operations", "copy", {value, cell}); });
    copying.ops.back().text = ir::carrying;
    for (ir::Op& op : copying.ops) e.builder.emit(std::move(op));
  }
}

Object cell_with(Elaborator& e, const Object& value) {
  Object cell = new_cell(e, value, value);
  set_cell(e, cell, value);
  return cell;
}

// `combine` on each pair of numbers in two objects that are alike.
Object zip_numbers(Elaborator& e, const Object& a, const Object& b,
                   const std::function<Object(const Object&, const Object&)>& combine) {
  if (!a.is<Tuple>()) return combine(a, b);
  Objects items;
  for (const Object& item : a.get<Tuple>()->items)
    items.push_back(zip_numbers(e, item, b.get<Tuple>()->items[items.size()], combine));
  return e.tuple(std::move(items));
}

Object load_cells(Elaborator& e, const Object& cells) {
  return zip_numbers(e, cells, cells, [&](const Object& cell, const Object&) {
    return cell.is<Tensor>() ? cell : Object{e.builder.load(*cell.get<ir::Value>())};
  });
}

// The two sides of a run-time branch, and the values that come out of it.
class Fork {
 public:
  Fork(Elaborator& e, ir::Value condition, const std::function<void()>& if_true, const std::function<void()>& if_false)
      : e_(&e),
        op_{.code = OpCode::if_else,
            .operands = {condition},
            .regions = {e.builder.region(if_true), e.builder.region(if_false)}} {}

  // For each pair, the one that belongs to the side taken. Sides without effects both run, and a select picks.
  Objects join(const std::vector<std::pair<Object, Object>>& pairs) {
    ir::Builder& builder = e_->builder;
    const bool pure = e_->kernel.is_pure(op_.regions[0]) && e_->kernel.is_pure(op_.regions[1]) &&
                      std::ranges::none_of(pairs, has_tile, &std::pair<Object, Object>::first);
    for (ir::Region& side : op_.regions) {
      for (ir::Op& op : pure ? std::exchange(side.ops, {}) : std::vector<ir::Op>{}) builder.emit(std::move(op));
    }
    Objects results;
    results.reserve(pairs.size());
    for (const auto& [first, second] : pairs) {
      results.push_back(zip_numbers(*e_, first, second, [&](const Object& a, const Object& b) {
        return pure ? Object{select(a, b)} : cell(a, b);
      }));
    }
    if (pure) return results;
    builder.emit(std::move(op_));
    for (Object& result : results) result = load_cells(*e_, result);
    return results;
  }

 private:
  ir::Value select(const Object& a, const Object& b) {
    const ir::Type type = e_->common_type(a, b);
    const ir::Value first = e_->convert(a, type);
    return e_->builder.select(op_.operands[0], first, e_->convert(b, type));
  }

  Object cell(const Object& a, const Object& b) {
    Object made = new_cell(*e_, a, b);
    e_->builder.extend(op_.regions[0], [&] { set_cell(*e_, made, a); });
    e_->builder.extend(op_.regions[1], [&] { set_cell(*e_, made, b); });
    return made;
  }

  Elaborator* e_;
  ir::Op op_;
};

}  // namespace

Object Elaborator::choose(const Object& condition, const std::function<Object()>& if_true,
                          const std::function<Object()>& if_false) {
  const Object taken = truth(condition);
  if (const auto* known = taken.get<bool>()) return *known ? if_true() : if_false();
  Object first;
  Object second;
  Fork fork(*this, value_of(taken), [&] { first = if_true(); }, [&] { second = if_false(); });
  if (!alike(*this, first, second))
    throw error("at run time there is no choosing between {} and {}", describe(first), describe(second));
  return fork.join({{first, second}})[0];
}

void Elaborator::execute_at_run_time(const Node& block) {
  if (execute(block) != Flow::next)
    throw error(
        "'return', 'break' and 'continue' cannot leave a run-time loop or branch, but for a 'return' that is in no "
        "loop");
}

// Each side of a run-time branch that may return runs on to the body's end.
Elaborator::Flow Elaborator::execute_body(std::vector<const Node*> rest) {
  while (!rest.empty()) {
    const Node& node = *rest.back();
    rest.pop_back();
    if (node.kind == Kind::block) {
      for (const Node& statement : std::views::reverse(node.children)) rest.push_back(&statement);
      continue;
    }
    if (node.kind != Kind::branch || !may_return(node) || stage_ == Stage::after_grid) {
      if (const Flow flow = execute(node); flow != Flow::next) return flow;
      continue;
    }
    const Visit visit(*this, node);
    const Object taken = truth(evaluate(node[0]));
    if (const auto* known = taken.get<bool>()) {
      rest.push_back(&node[*known ? 1 : 2]);
      continue;
    }
    const auto side = [&, before = scope_->names](const Node& block) {
      scope_->names = before;
      std::vector<const Node*> statements = rest;
      statements.push_back(&block);
      const Flow flow = execute_body(std::move(statements));
      if (flow == Flow::broke || flow == Flow::continued) throw error("this has 'break' or 'continue' outside a loop");
      return flow == Flow::returned ? returned_ : Object{};
    };
    Object first;
    Object second;
    Fork fork(*this, value_of(taken), [&] { first = side(node[1]); }, [&] { second = side(node[2]); });
    if (alike(*this, first, second)) {
      returned_ = fork.join({{first, second}})[0];
    } else if (first.is_none() && second.is_none()) {
      fork.join({});
      returned_ = {};
    } else {
      throw error("this returns {} on one side of a run-time branch, and {} on the other", type_in_words(*this, first),
                  type_in_words(*this, second));
    }
    return Flow::returned;
  }
  return Flow::next;
}

Elaborator::Flow Elaborator::branch(const Node& node) {
  const Object taken = truth(evaluate(node[0]));
  if (const auto* known = taken.get<bool>()) return execute(node[*known ? 1 : 2]);
  Names& names = scope_->names;
  Names other = names;
  const auto if_true = [&] {
    execute_at_run_time(node[1]);
    std::swap(names, other);
  };
  Fork fork(*this, value_of(taken), if_true, [&] { execute_at_run_time(node[2]); });
  const Object one_sided{
      Unavailable{"is set on only one side of a run-time branch, or to things that cannot be chosen between"}};
  for (const auto& entry : other) names.try_emplace(entry.first, one_sided);
  std::vector<std::pair<Object, Object>> pairs;
  std::vector<std::string> joined;
  for (auto& [name, if_false] : names) {
    const Object& value = other.try_emplace(name, one_sided).first->second;
    if (value == if_false) continue;
    if (alike(*this, value, if_false)) {
      pairs.emplace_back(value, if_false);
      joined.push_back(name);
    }
    if_false = one_sided;
  }
  const Objects results = fork.join(pairs);
  for (std::size_t i = 0; i < joined.size(); ++i) name_after(joined[i], names[joined[i]] = results[i]);
  return Flow::next;
}

// For each name that the loop sets: its cells if it holds numbers now, else the mark that it has no value.
Elaborator::Names Elaborator::carry(const Node& loop, const Node& target_node) {
  std::set<std::string> assigned;
  std::set<std::string> counters;
  collect_assigned(*this, loop, assigned);
  collect_targets(target_node, counters);
  Names cells;
  for (const std::string& name : assigned) {
    const auto found = scope_->names.find(name);
    if (found == scope_->names.end() || counters.contains(name) || !alike(*this, found->second, found->second)) {
      cells[name] = {Unavailable{
          "is set inside a run-time loop; to use it here, give it a number or a tile in registers before that loop"}};
      continue;
    }
    cells[name] = zip_numbers(*this, found->second, found->second, [&](const Object& number_now, const Object&) {
      Object cell = cell_with(*this, number_now);
      name_after(name, cell);
      return cell;
    });
  }
  return cells;
}

void Elaborator::load_carried(const Names& cells) {
  for (const auto& [name, cell] : cells) scope_->names[name] = cell.is<Unavailable>() ? cell : load_cells(*this, cell);
}

// A tile that is another name's cell is copied first, as that cell may be set before this one.
void Elaborator::store_carried(const Names& cells) {
  std::set<ir::Value> tiles;
  std::vector<std::pair<Object, Object>> stores;
  for (const auto& [name, cell] : cells) {
    if (cell.is<Unavailable>()) continue;
    const Object& value = scope_->names[name];
    if (!alike(*this, cell, value)) {
      throw error("'{}' changes its shape or its type inside this loop, from {} to {}", name,
                  type_in_words(*this, load_cells(*this, cell)), type_in_words(*this, value));
    }
    zip_numbers(*this, cell, value, [&](const Object& place, const Object& now) {
      const auto* pointer = place.get<ir::Value>();
      if (pointer == nullptr) tiles.insert(place.get<Tensor>()->pointer);
      const ir::Type type = pointer == nullptr ? ir::Type{} : builder.type(*pointer).in(ir::Space::value);
      if (pointer != nullptr && !is_lossless(now, type)) {
        throw error(
            "'{}' is {} before this loop, and {} inside it; give it that type from the start, as in T.{}(value)", name,
            type.to_string(), type_of(now).to_string(), name_of(type_of(now).dtype));
      }
      stores.emplace_back(place, pointer == nullptr ? now : Object{convert(now, type)});
      return Object{};
    });
  }
  for (auto& [cell, value] : stores) {
    const Tensor* tile = value.get<Tensor>();
    if (tile != nullptr && tiles.contains(tile->pointer) && tile->pointer != cell.get<Tensor>()->pointer)
      value = cell_with(*this, value);
  }
  for (const auto& [cell, value] : stores) set_cell(*this, cell, value);
}

void Elaborator::parallel_loop(const Node& node, const Domain& domain) {
  std::set<std::string> assigned;
  collect_assigned(*this, node, assigned);
  const auto forget = [&] {
    for (const std::string& name : assigned) {
      scope_->names[name] = {
          Unavailable{"is set inside T.parallel, where each element has its own; store it in a tile"}};
    }
  };
  forget();
  builder.emit(parallel(domain.shape, [&](const Objects& index) {
    assign(node[0], domain.is_flat ? index[0] : tuple(index));
    execute_at_run_time(node[2]);
  }));
  forget();
}

void Elaborator::counted_loop(const Node& node, const Range& range) {
  const ir::Type type = common_type(range.begin, range.end);
  if (type != ir::Type{DType::int32} && type != ir::Type{DType::int64})
    throw error("a range counts in int32 or int64, not {}", type.to_string());
  convert(whole(range.step), type);
  ir::Op loop{.code = OpCode::for_loop,
              .operands = {convert(range.begin, type), convert(range.end, type)},
              .number = range.step,
              .stages = range.stages,
              .unrolling = range.unrolling};
  const Names cells = carry(node, node[0]);
  const ir::Value counter = builder.fresh(type);
  if (range.step > 1) strides[counter] = range.step;
  loop.regions.push_back(builder.region([&] {
    load_carried(cells);
    const auto& scaled = range.first_and_step;
    assign(node[0], scaled ? binary("+", scaled->first, binary("*", {counter}, scaled->second)) : Object{counter});
    execute_at_run_time(node[2]);
    store_carried(cells);
  }));
  loop.regions[0].arguments = {counter};
  builder.emit(std::move(loop));
  load_carried(cells);
}

Elaborator::Flow Elaborator::for_loop(const Node& node) {
  const Object iterable = evaluate(node[1]);
  if (const auto* domain = iterable.get<Domain>()) {
    parallel_loop(node, *domain);
    return Flow::next;
  }
  if (iterable.is<Range>() && in_grid()) {
    counted_loop(node, *iterable.get<Range>());
    return Flow::next;
  }
  for (const Object& item : items_of(iterable)) {
    assign(node[0], item);
    const Flow flow = execute(node[2]);
    if (flow == Flow::returned) return flow;
    if (flow == Flow::broke) break;
  }
  return Flow::next;
}

void Elaborator::while_loop(const Node& node) {
  if (!in_grid()) throw error("a while loop runs at run time, so it belongs inside `with T.grid(...)`");
  const Names cells = carry(node, Node{});
  ir::Op loop{.code = OpCode::while_loop, .regions = {{}, {}}};
  builder.extend(loop.regions[0], [&] {
    load_carried(cells);
    loop.regions[0].yields = {value_of(truth(evaluate(node[0])))};
  });
  builder.extend(loop.regions[1], [&] {
    load_carried(cells);
    execute_at_run_time(node[1]);
    store_carried(cells);
  });
  builder.emit(std::move(loop));
  load_carried(cells);
}

}  // namespace bitlathe::lang
