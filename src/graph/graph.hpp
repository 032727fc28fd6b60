// A model for one segment of its inputs' shapes: tensors, each defined by an expression over earlier ones.
#pragma once

#include <deque>

#include "base/support/text.hpp"
#include "bitlathe/weight.hpp"
#include "graph/indices.hpp"

namespace bitlathe::graph {

using bitlathe::bracketed;

inline constexpr std::size_t max_rank = 16;

// A constant matrix that `weights=` has rounded. Its first axis is the weight's rows, or if it is transposed its last.
struct RoundedMatrix {
  Weight weight;
  bool is_transposed;
};

struct Tensor {
  enum class Role : std::uint8_t {
    input,
    given,     // a constant with its data
    computed,  // by `body`
    joined,    // its `parts` lie one after another along `axis`
    updated,   // parts[0], into which parts[1] is then scattered
    weight,    // a Weight: what `pack` makes, or else an input
    product,   // parts[0] times the transpose of parts[1], by the library's matmul, and then `epilogue`
  };

  Role role = Role::computed;
  DType dtype = DType::float32;
  Sizes shape = {};
  std::string name = {};
  Expr body = {};
  Array data = {};                    // row-major and on the host; a computed constant has it once it is folded
  std::function<Array()> fetch = {};  // gives that, if it is made only on demand
  std::optional<RoundedMatrix> rounded = {};
  Exprs elements = {};  // of a small one that follows from sizes, as a shape does
  std::vector<Tensor*> parts =
      {};  // as its role says; of a computed one, what its kernel reads beside the body's loads
  struct Epilogue {
    Tensor* bias = nullptr;
    Tensor* residual = nullptr;
    std::string activation = {};
    bool gated = false;
  } epilogue = {};
  std::function<Weight()> pack = {};  // two weights with one name have one format
  int axis = 0;
  int bits = 0;  // of an integer that is narrower than its dtype

  bool is_constant = false;
  bool is_view = false;  // it only moves or widens elements, so a load takes its body in its place
  std::int64_t serial = 0;
  Key key = {};  // a constant's follows from its values, and so is the same in each graph of a model
  std::map<int, std::string> operators = {};  // those of the model that went into it, by their positions

  // What the passes decide.
  bool is_stored = false;       // it has memory, however it is used
  std::vector<int> order = {};  // of its axes in memory, outermost first
  Tensor* host = nullptr;       // it lies within another's memory,
  Size offset = 0;              // starting at this element
  Sizes strides = {};           // a port has them from the start if it is not dense
  DType storage = DType::float32;

  [[nodiscard]] Size count() const { return count_of(shape); }
  [[nodiscard]] bool is_known() const { return is_constant || !elements.empty(); }  // before a run
  [[nodiscard]] bool has_parts() const { return role == Role::joined || role == Role::updated; }
  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  Expr operator()(const Exprs& index) { return load(*this, index); }

  // The tensors that it is made from, each once.
  [[nodiscard]] std::vector<Tensor*> sources() const;
};

// Thrown when a shape depends on the values of a tensor that is no constant.
struct NeedsValues {
  Tensor* tensor;
  std::size_t node = 0;  // of the program, which asked
};

struct IndexCheck {
  Tensor* indices;
  Sizes extents;
  Tensor* faults;  // int32, with a 1 for each run of the indices that has a bad one
  std::string name;
};

using Element = std::function<Expr(const Exprs& index)>;

class Graph {
 public:
  // For a constant, this may give an equal one that is already there.
  Tensor& add(Tensor tensor);

  // Equal identities must mean equal data, throughout a model.
  Tensor& constant(Array data, std::string_view identity);

  // A small tensor of numbers and sizes.
  Tensor& listed(DType dtype, const Exprs& elements, const Sizes& shape);
  Tensor& listed(const Sizes& values, const Sizes& shape);

  // `element` is not called for an empty tensor. A small constant is folded at once.
  Tensor& compute(DType dtype, const Sizes& shape, const Element& element);

  // `element` gets the kept axes and the reduced ones.
  Tensor& reduce(Function combine, DType dtype, const Sizes& shape, const Sizes& reduced,
                 const std::function<Expr(const Exprs&, const Exprs&)>& element);

  // With NumPy's broadcasting. `dtype` is the result's, and `function` gets an element of each.
  Tensor& map(DType dtype, const std::vector<Tensor*>& operands, const Element& function);

  Tensor& reshape(Tensor& tensor, const Sizes& shape);
  Tensor& join(const std::vector<Tensor*>& parts, int axis);

  // `data`, with each element of `updates` put at the index that `destination` gives for it, or combined with what is
  // there. Where several go to one place and are not combined, any may stay.
  Tensor& scatter(Tensor& data, Tensor& updates, const std::function<Exprs(const Exprs&)>& destination,
                  std::optional<Function> combine);

  // The same integers, known to fit in so many bits; or the tensor itself, for 0.
  Tensor& narrowed(Tensor& tensor, int bits);

  // A copy that is sure to be stored.
  Tensor& stored(Tensor& tensor);

  // Makes a run fail, with `name`, unless each index is a position on an axis of its extent. With several extents they
  // take turns along the last axis. This is apart from the loads, which may be fused away. Constants are checked at
  // once.
  void check_indices(Tensor& indices, const Sizes& extents, const std::string& name);

  Expr fresh_axis(const Size& extent) { return axis(next_axis_++, extent); }

  std::vector<Tensor*> tensors;  // each after its sources
  std::vector<Tensor*> inputs;
  std::vector<Tensor*> outputs;
  std::vector<IndexCheck> index_checks;
  std::map<int, std::string> current_operator;  // which new tensors are noted to come from

 private:
  Tensor& empty(DType dtype, const Sizes& shape);

  std::deque<Tensor> owned_;
  std::map<Key, Tensor*> constants_;
  std::int64_t next_axis_ = 2 * max_rank;
};

bool is_view(const Expr& body);

// The tensor that the body loads with its axes in some order, and for each of its axes which one indexes it.
std::optional<std::pair<Tensor*, std::vector<int>>> permuted_source(const Expr& body, const Sizes& shape);

// The tensor that the body only copies, or null.
Tensor* copied_source(const Expr& body, const Sizes& shape);

std::vector<int> row_major(const Tensor& tensor);  // as an order of its axes

// The tensor whose memory this one lies in, which may be itself.
Tensor& root_of(Tensor& tensor);

// With the tensor's own expression in the place of each load of it.
Expr with_body_of(const Tensor& tensor, const Expr& root);

Sizes broadcast_shape(const Sizes& a, const Sizes& b);

// The element of a tensor that an index of a larger shape stands for.
Expr broadcast_load(Tensor& tensor, const Exprs& index);

// The result of "ab,bc->ac" and its like.
Tensor& einsum(Graph& graph, std::string_view equation, const std::vector<Tensor*>& operands);

}  // namespace bitlathe::graph
