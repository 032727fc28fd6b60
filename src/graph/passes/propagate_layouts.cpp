#include <algorithm>

#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

using Order = std::vector<int>;

// For each element. A product's loads are the hardest to do with a stride, and then its stores.
constexpr double operand_weight = 4;
constexpr double result_weight = 3;
constexpr double plain_weight = 1;

// The order in which these loops, of which the last is innermost, would walk through memory as they use the index.
Order order_for(const Tensor& root, const Exprs& index, const Exprs& loops) {
  std::vector<std::ptrdiff_t> ranks(index.size(), -1);
  std::optional<std::size_t> innermost;
  for (std::ptrdiff_t loop = 0; loop < std::ssize(loops); ++loop) {
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      if (!depends_on(index[axis], loops[loop])) continue;
      if (ranks[axis] < 0) ranks[axis] = loop;
      innermost = axis;
    }
  }
  if (innermost) ranks[*innermost] = std::ssize(loops);
  Order order = row_major(root);
  std::ranges::stable_sort(order, {}, [&](int axis) { return std::pair(root.shape[axis].hint() > 1, ranks[axis]); });
  return order;
}

// As they stand in the memory of a tensor of that order, which has that index.
void sort_loops(Exprs& loops, const Order& order, const Exprs& index) {
  std::ranges::stable_sort(loops, {}, [&](const Expr& loop) {
    return std::ranges::find_if(order, [&](int axis) { return depends_on(index[axis], loop); });
  });
}

void sort_loops(Exprs& loops, const Group& group) { sort_loops(loops, root_of(*group.result).order, group.index); }

// A convolution's taps move with its rows, and go outside its channels.
void sort_depth(Product& product) {
  const Exprs loads = find_all(product.a, Kind::load);
  std::ranges::stable_partition(product.k, [&](const Expr& axis) {
    return !loads.empty() && std::ranges::any_of(loads.back()->operands, [&](const Expr& position) {
      return depends_on(position, axis) && std::ranges::any_of(product.rows, std::bind_front(depends_on, position));
    });
  });
}

class Propagation {
 public:
  void request(const Expr& expr, const Exprs& loops, double weight) {
    rewrite(expr, [&](const Expr& one) {
      if (one->kind == Kind::load) request(*one->tensor, one->operands, loops, weight);
      return one->kind == Kind::reduce ? one : nullptr;
    });
  }

  // A kernel's stores hardly care for more than the innermost axis.
  void request(Tensor& tensor, const Exprs& index, const Exprs& loops, double weight, double outer_share = 1) {
    Tensor& root = root_of(tensor);
    const Order order = order_for(root, index, loops);
    weight *= static_cast<double>(tensor.count().hint());
    if (!order.empty()) requests_[&root].innermost[order.back()] += weight;
    requests_[&root].whole[order] += weight * outer_share;
  }

  void settle(Tensor& root) {
    if (std::ssize(root.order) == root.rank()) return;
    Votes& votes = requests_[&root];
    const auto support = [&](const auto& vote) { return std::pair(votes.innermost[vote.first.back()], vote.second); };
    root.order = votes.whole.empty() ? row_major(root) : std::ranges::max_element(votes.whole, {}, support)->first;
  }

  void pass_through(Group& group) {
    std::optional<Product>& product = group.product;
    if (product)
      request(*group.result, group.index, product->batch + product->rows + product->columns, result_weight, 0.25);
    if (!product) follow_settled(group);
    settle(root_of(*group.result));
    sort_loops(group.loops, group);
    request(group.body, group.loops, plain_weight);
    if (product) {
      for (Exprs* loops : {&product->batch, &product->rows, &product->columns}) sort_loops(*loops, group);
      sort_depth(*product);
      request(product->a, product->batch + product->rows + product->k, operand_weight);
      request(product->b, product->batch + product->k + product->columns, plain_weight);
    }
    for (const Expr& reduction : find_all(group.body, Kind::reduce)) {
      Exprs loops = group.loops;
      const Exprs bound = bound_axes(reduction);
      const bool is_for_elements = !loops.empty() && reduction->axes.size() == loops.size();
      loops.insert(loops.end() - (is_for_elements ? 1 : 0), bound.begin(), bound.end());
      request(reduction->operands[0], loops, plain_weight);
    }
  }

 private:
  // A source whose order a pass has set asks for the same of what is made from it.
  void follow_settled(const Group& group) {
    for (const Expr& load : find_all(group.body, Kind::load)) {
      if (!load->tensor->is_stored || load->tensor->order.empty() || load->axes != group.body->axes) continue;
      Exprs loops = group.loops;
      sort_loops(loops, load->tensor->order, load->operands);
      request(*group.result, group.index, loops, plain_weight);
    }
  }

  struct Votes {
    std::map<int, double> innermost;
    std::map<Order, double> whole;
  };

  std::map<Tensor*, Votes> requests_;
};

void set_strides(Tensor& tensor) {
  if (!tensor.strides.empty()) return;
  tensor.strides.assign(tensor.rank(), 0);
  Size stride = 1;
  for (auto axis = tensor.order.rbegin(); axis != tensor.order.rend(); stride *= tensor.shape[*axis++])
    tensor.strides[*axis] = stride;
}

}  // namespace

void propagate_layouts(Graph& graph, std::vector<Group>& groups) {
  for (Tensor* port : graph.outputs) port->order = row_major(*port);
  for (Tensor* tensor : graph.tensors) {
    const bool is_matrix = tensor->role == Tensor::Role::product;
    for (Tensor* operand : is_matrix ? tensor->sources() : std::vector<Tensor*>{}) operand->order = row_major(*operand);
    if (is_matrix || tensor->role == Tensor::Role::input || tensor->role == Tensor::Role::weight)
      tensor->order = row_major(*tensor);
  }
  Propagation propagation;
  std::for_each(groups.rbegin(), groups.rend(), [&](Group& group) { propagation.pass_through(group); });

  for (auto next = graph.tensors.rbegin(); next != graph.tensors.rend(); ++next) {
    Tensor& tensor = **next;
    if (tensor.host == nullptr) {
      propagation.settle(tensor);
      set_strides(tensor);
    }
    for (Size start = 0; Tensor * part : tensor.has_parts() ? tensor.parts : std::vector<Tensor*>{}) {
      std::tie(part->order, part->strides, part->offset) = std::tie(tensor.order, tensor.strides, tensor.offset);
      part->host = &root_of(tensor);
      if (tensor.role == Tensor::Role::joined)
        part->offset += std::exchange(start, start + part->shape[tensor.axis]) * tensor.strides[tensor.axis];
    }
  }
}

}  // namespace bitlathe::graph
