#include <algorithm>
#include <set>

#include "graph/functions.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_nodes = 300;  // in one kernel: a compiler's time grows faster than a loop's length
constexpr std::size_t most_sources = 24;
constexpr double most_repeats = 3;  // of an element's arithmetic, to spare its trip through memory

double size_of(const Exprs& axes) { return static_cast<double>(count_of(axes).hint()); }

double size_of(const Expr& expr, const Exprs& loops) {
  double size = 1;
  for (const Expr& loop : loops) size *= depends_on(expr, loop) ? static_cast<double>(extent_of(loop).hint()) : 1;
  return size;
}

// How many times each reduction of a kernel is computed.
double repeats_of(const Expr& reduction, const Group& group, const std::optional<Exprs>& rows) {
  return size_of(rows && reduction->axes.size() < group.loops.size() ? *rows : group.loops);
}

// The terms that a kernel's reductions add up. Infinite if one depends on the axes of another around it.
double work_of(const Group& group) {
  if (const auto& product = group.product) return size_of(group.loops) * size_of(product->k);
  const Exprs reductions = find_all(group.body, Kind::reduce);
  const std::optional<Exprs> rows = row_axes(group.loops, reductions);
  double work = 0;
  for (const Expr& one : reductions) {
    if (!one->axes.empty() && one->axes.back() >= std::ssize(group.index))
      return std::numeric_limits<double>::infinity();
    work += repeats_of(one, group, rows) * size_of(bound_axes(one));
  }
  return work;
}

class Fuser {
 public:
  explicit Fuser(Graph& graph) : graph_(&graph) {}

  void run() {
    for (Tensor* tensor : graph_->tensors) note_origin(*tensor);
    const std::set<Tensor*> outputs(graph_->outputs.begin(), graph_->outputs.end());
    for (auto next = graph_->tensors.rbegin(); next != graph_->tensors.rend(); ++next) {
      Tensor& tensor = **next;
      std::set<Tensor*> users = std::move(users_[&tensor]);
      if (tensor.is_constant || (users.empty() && !outputs.contains(&tensor))) continue;
      if (!merge(tensor, users)) users = {&tensor};
      for (Tensor* source : tensor.sources()) users_[source].insert(users.begin(), users.end());
    }
  }

 private:
  void note_origin(Tensor& tensor) {
    if (!tensor.body || tensor.is_constant || tensor.is_view) return;
    if (tensor.body->kind == Kind::reduce) {
      if (classify(*graph_, tensor, tensor.body).product) after_products_[&tensor] = tensor.serial;
      if (!after_products_.contains(&tensor)) statistics_.insert(&tensor);
      return;
    }
    std::vector<Tensor*> sources = tensor.sources();
    std::erase_if(sources, [](const Tensor* source) { return source->is_constant; });
    const auto is_statistic = [&](Tensor* source) { return statistics_.contains(source); };
    const auto is_of_rows = [&](Tensor* source) { return is_statistic(source) && source->count().hint() > 1; };
    const auto is_sum = [&](Tensor* source) {
      return after_products_.contains(source) && (source->is_stored || source->count().hint() == tensor.count().hint());
    };
    if (std::ranges::all_of(sources, is_statistic)) statistics_.insert(&tensor);
    if (std::ranges::any_of(sources, is_of_rows)) return;
    for (Tensor* source : sources) {
      if (is_sum(source)) after_products_[&tensor] = std::max(after_products_[&tensor], after_products_[source]);
    }
  }

  // A kernel has one product, that of the first codes to be merged into it. Any other product had better store its
  // codes than its sums, which are four times as large.
  bool claim_epilogue(Tensor& tensor, Tensor& user) {
    if (!as_quantized(tensor.body) || !after_products_.contains(&tensor)) return true;
    return claims_.try_emplace(&user, after_products_[&tensor]).first->second == after_products_[&tensor];
  }

  bool merge(Tensor& tensor, const std::set<Tensor*>& users) {
    if (!tensor.body || tensor.is_stored) return false;
    const bool only_moves = is_view(tensor.body);
    if (!only_moves && users.size() > 1) return false;
    for (Tensor* user : users) {
      const Expr body = with_body_of(tensor, user->body);
      if (!only_moves && (!pays(tensor, *user, body) || !claim_epilogue(tensor, *user))) return false;
      user->body = body;
      user->operators.insert(tensor.operators.begin(), tensor.operators.end());
    }
    return true;
  }

  // How many elements of the tensor the kernel would compute.
  double uses_of(Tensor& tensor, const Group& group, const Expr& body) {
    const Exprs reductions = find_all(body, Kind::reduce);
    const std::optional<Exprs> rows = row_axes(group.loops, reductions);
    double count = 0;
    const auto add = [&](const Expr& part, const Exprs& bound, double repeats) {
      rewrite(part, [&](const Expr& expr) {
        if (expr->tensor == &tensor)
          count += statistics_.contains(&tensor) ? size_of(expr, group.loops + bound) : repeats;
        return expr->kind == Kind::reduce ? expr : nullptr;
      });
    };
    add(body, {}, size_of(group.loops));
    for (const Expr& one : reductions)
      add(one->operands[0], bound_axes(one), repeats_of(one, group, rows) * size_of(bound_axes(one)));
    return count;
  }

  bool pays(Tensor& tensor, Tensor& user, const Expr& body) {
    std::size_t nodes = 0;
    std::set<const Tensor*> sources;
    visit(body, [&](const Expr& expr) {
      if (sources.insert(expr->tensor).second || expr->tensor == nullptr) nodes += code_size_of(expr->function);
    });
    if (nodes > most_nodes || sources.size() > most_sources) return false;
    if (body->kind == Kind::scatter && !find_all(body, Kind::reduce).empty()) return false;
    const Group before = classify(*graph_, user, user.body);
    const Group after = classify(*graph_, user, body);
    if (before.product && !after.product) return false;
    if (tensor.body->kind != Kind::reduce) {
      const double allowed = after_products_.contains(&tensor) ? 1 : most_repeats;
      return uses_of(tensor, {.loops = classify(*graph_, user, whole(0)).loops}, user.body) <=
             allowed * static_cast<double>(tensor.count().hint());
    }
    const Group alone = classify(*graph_, tensor, tensor.body);
    const auto sides = [](const Product& product) {
      return std::minmax({count_of(product.rows).hint(), count_of(product.columns).hint()});
    };
    if (alone.product && !(after.product && sides(*after.product) == sides(*alone.product))) return false;
    return work_of(after) <= work_of(before) + work_of(alone);
  }

  Graph* graph_;
  std::map<Tensor*, std::set<Tensor*>> users_;  // the kernels that load each
  std::set<Tensor*> statistics_;                // which follow from other reductions alone

  // These have a product's serial number: for a tensor that could be computed in its epilogue, and for a kernel that
  // has taken in its codes.
  std::map<Tensor*, std::int64_t> after_products_;
  std::map<Tensor*, std::int64_t> claims_;
};

}  // namespace

void remove_unused(Graph& graph) {
  std::set<Tensor*> used(graph.outputs.begin(), graph.outputs.end());
  for (auto next = graph.tensors.rbegin(); next != graph.tensors.rend(); ++next) {
    if (!used.contains(*next) || (*next)->is_constant) continue;
    for (Tensor* source : (*next)->sources()) used.insert(source);
  }
  std::erase_if(graph.tensors, [&](Tensor* tensor) { return !used.contains(tensor); });
}

void fuse(Graph& graph) {
  Fuser(graph).run();
  remove_unused(graph);
}

void place_parts(Graph& graph) {
  for (Tensor* whole : graph.tensors) {
    if (!whole->has_parts()) continue;
    for (Tensor*& part : whole->parts) {
      Tensor* source = whole->role == Tensor::Role::joined ? copied_source(part->body, part->shape) : nullptr;
      if (source != nullptr && source->dtype == part->dtype && !source->is_constant && !source->is_stored &&
          source->host == nullptr && (source->role == Tensor::Role::computed || source->role == Tensor::Role::joined))
        part = source;
      part->host = whole;
    }
  }
  remove_unused(graph);
}

void fold_factors(Group& group, const Settings& settings) {
  if (!group.product || !group.product->b->is_constant || !find_all(group.product->b, Kind::dequantize).empty()) return;
  if (operand_type(*group.product, settings) == DType::float16) return;  // whose range the factor could leave
  const Expr sum = argument(0, DType::float32);
  const auto is = [](const Expr& expr, Function function) {
    return applies(expr, function) && expr->operands[1]->is_constant;
  };
  for (const Expr& scaled : find_all(group.body, Kind::apply)) {
    if (!is(scaled, Function::multiply)) continue;
    const auto& [value, factor] = std::pair(scaled->operands[0], scaled->operands[1]);
    const bool has_bias = is(value, Function::add);
    const auto has = [&, factor = factor](const Expr& axis) { return depends_on(factor, axis); };
    if (!same(has_bias ? value->operands[0] : value, sum) || factor->axes.empty() ||
        std::ranges::any_of(group.product->rows, has) ||
        !find_all(replaced(group.body, scaled, factor), Kind::argument).empty())
      continue;
    group.product->b = group.product->b * factor;
    group.body = replaced(group.body, scaled, has_bias ? sum + value->operands[1] * factor : sum);
    return;
  }
}

}  // namespace bitlathe::graph
