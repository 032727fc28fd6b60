// Loops and branches. Those whose course is known are followed while compiling. In the others, a name that changes
// lives in a cell of local memory, which the target's compiler turns back into a register.
#include <set>

#include "lang/elaborator.hpp"
#include "types/dtype.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Node::Kind;
using ir::OpCode;

void collect_targets(const Node& node, std::set<std::string>& names) {
  if (node.kind == Kind::name) names.insert(node.text);
  if (node.kind != Kind::tuple) return;
  for (const Node& child : node.children) collect_targets(child, names);
}

void collect_assigned(const Node& node, std::set<std::string>& names) {
  if (node.kind == Kind::function || node.kind == Kind::class_) {
    names.insert(node.text);
    return;
  }
  if (node.kind == Kind::assign || node.kind == Kind::update || node.kind == Kind::for_loop)
    collect_targets(node[0], names);
  for (const Node& child : node.children) collect_assigned(child, names);
}

// Whether the objects are numbers, or tuples of numbers, of one shape.
bool alike(const Object& a, const Object& b) {
  if (!a.is<Tuple>() || !b.is<Tuple>()) return a.is_number() && b.is_number();
  return std::ranges::equal(a.get<Tuple>()->items, b.get<Tuple>()->items, alike);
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
  return zip_numbers(e, cells, cells,
                     [&](const Object& cell, const Object&) { return Object{e.builder.load(*cell.get<ir::Value>())}; });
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
    const bool pure = e_->kernel.is_pure(op_.regions[0]) && e_->kernel.is_pure(op_.regions[1]);
    for (ir::Region& side : op_.regions) {
      for (ir::Op& op : pure ? std::exchange(side.ops, {}) : std::vector<ir::Op>{}) builder.emit(std::move(op));
    }
    Objects results;
    results.reserve(pairs.size());
    for (const auto& [first, second] : pairs) {
      results.push_back(zip_numbers(*e_, first, second, [&](const Object& a, const Object& b) {
        return Object{pure ? select(a, b) : cell(a, b)};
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

  ir::Value cell(const Object& a, const Object& b) {
    const ir::Type type = e_->common_type(a, b);
    const ir::Value pointer = e_->builder.allocate(type.in(ir::Space::local), 1);
    e_->builder.extend(op_.regions[0], [&] { e_->builder.store(pointer, e_->convert(a, type)); });
    e_->builder.extend(op_.regions[1], [&] { e_->builder.store(pointer, e_->convert(b, type)); });
    return pointer;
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
  if (!alike(first, second))
    throw error("at run time there is no choosing between {} and {}", describe(first), describe(second));
  return fork.join({{first, second}})[0];
}

void Elaborator::execute_at_run_time(const Node& block) {
  if (execute(block) != Flow::next)
    throw error("'return', 'break' and 'continue' cannot leave a run-time loop or branch");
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
    if (alike(value, if_false)) {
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
  collect_assigned(loop, assigned);
  collect_targets(target_node, counters);
  Names cells;
  for (const std::string& name : assigned) {
    const auto found = scope_->names.find(name);
    if (found == scope_->names.end() || counters.contains(name) || !alike(found->second, found->second)) {
      cells[name] = {Unavailable{"is set inside a run-time loop; to use it here, give it a number before that loop"}};
      continue;
    }
    cells[name] = zip_numbers(*this, found->second, found->second, [&](const Object& number_now, const Object&) {
      const ir::Value pointer = builder.allocate(type_of(number_now).in(ir::Space::local), 1);
      kernel.values[pointer.id].name = name;
      builder.store(pointer, value_of(number_now));
      return Object{pointer};
    });
  }
  return cells;
}

void Elaborator::load_carried(const Names& cells) {
  for (const auto& [name, cell] : cells) scope_->names[name] = cell.is<Unavailable>() ? cell : load_cells(*this, cell);
}

void Elaborator::store_carried(const Names& cells) {
  for (const auto& [name, cell] : cells) {
    const Object& value = scope_->names[name];
    if (cell.is<Unavailable>()) continue;
    if (!alike(cell, value)) throw error("'{}' changes its shape inside this loop", name);
    zip_numbers(*this, cell, value, [&](const Object& pointer, const Object& number_now) {
      const ir::Value place = *pointer.get<ir::Value>();
      builder.store(place, coerce(number_now, builder.type(place).in(ir::Space::value)));
      return Object{};
    });
  }
}

void Elaborator::counted_loop(const Node& node, const Range& range) {
  const ir::Type type = common_type(range.begin, range.end);
  if (type != ir::Type{DType::int32} && type != ir::Type{DType::int64})
    throw error("a range counts in int32 or int64, not {}", type.to_string());
  convert(whole(range.step), type);
  ir::Op loop{.code = OpCode::for_loop,
              .operands = {convert(range.begin, type), convert(range.end, type)},
              .number = range.step};
  const Names cells = carry(node, node[0]);
  const ir::Value counter = builder.fresh(type);
  loop.regions.push_back(builder.region([&] {
    load_carried(cells);
    assign(node[0], {counter});
    execute_at_run_time(node[2]);
    store_carried(cells);
  }));
  loop.regions[0].arguments = {counter};
  builder.emit(std::move(loop));
  load_carried(cells);
}

Elaborator::Flow Elaborator::for_loop(const Node& node) {
  const Object iterable = evaluate(node[1]);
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
