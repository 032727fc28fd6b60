// The tile IR: values in SSA form, and operations in nested regions. What changes over time lives in local memory, so
// loops and branches yield nothing.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/array.hpp"
#include "support/source.hpp"

namespace bitlathe::ir {

inline constexpr int warp_size = 32;

// One lane of a number: its bit pattern, padded with zeros.
using Bits = std::uint64_t;

enum class Space : std::uint8_t { value, global, shared, local };

// A number, a vector of numbers, or (in any space but `value`) a pointer to one of those.
struct Type {
  DType dtype = DType::int32;
  int lanes = 1;
  Space space = Space::value;

  [[nodiscard]] bool is_pointer() const { return space != Space::value; }
  [[nodiscard]] int size() const;  // bytes; for a pointer, of what it points at
  [[nodiscard]] Type scalar() const { return {dtype}; }
  [[nodiscard]] Type with(DType other) const { return {other, lanes, space}; }
  [[nodiscard]] Type in(Space other) const { return {dtype, lanes, other}; }
  [[nodiscard]] std::string to_string() const;
  bool operator==(const Type&) const = default;
};

struct Value {
  int id = -1;
  auto operator<=>(const Value&) const = default;
};

struct ValueInfo {
  Type type;
  std::string name = {};              // the source's name for it, if it had one
  std::optional<Bits> constant = {};  // constants are scalars, and no operation defines them
};

enum class OpCode : std::uint8_t {
  // Lane by lane, on two operands of one type. Floats narrower than float32 have no arithmetic.
  add,
  subtract,
  multiply,
  divide,        // floats only
  floor_divide,  // as in Python, but a zero divisor gives 0
  modulo,        // likewise
  minimum,       // a < b ? a : b
  maximum,       // a > b ? a : b
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  equal,
  not_equal,
  less,
  less_equal,
  // Also free of effects.
  select,        // (condition, if true, if false)
  cast,          // to a float: the nearest. From a float to an integer: towards zero, saturating, NaN giving 0
  bitcast,       // the same bytes, or the same address, as another type
  vector,        // (one operand for each lane)
  extract,       // lane `number` of a vector
  thread_index,  // within the block
  block_index,   // along grid axis `number`
  offset,        // (pointer, elements)
  peer,          // (shared pointer, rank): the same place in another block of the cluster
  // Memory.
  allocate,  // `number` elements
  load,      // (pointer)
  store,     // (pointer, value)
  // Control.
  for_loop,     // (begin, end), in steps of `number`; the region's argument is the counter
  while_loop,   // the first region yields the condition, the second is the body
  if_else,      // (condition)
  call,         // instruction `number`
  assertion,    // (condition, values to quote...), checked at launch
  check_index,  // (index, extent) of axis `number` of the tensor named `text`; only the simulator gets these
  // Between threads.
  shuffle,  // (value, lane)
  sync_warp,
  barrier,
  cluster_arrive,  // with the number 1 it orders no memory, and says only that the block has started
  cluster_wait,
};

std::string_view name_of(OpCode code);
constexpr bool is_binary(OpCode code) { return code <= OpCode::less_equal; }
constexpr bool is_comparison(OpCode code) { return code >= OpCode::equal && code <= OpCode::less_equal; }

struct Op;

struct Region {
  std::vector<Value> arguments = {};
  std::vector<Op> ops;
  std::vector<Value> yields = {};
};

struct Op {
  OpCode code = OpCode::add;
  std::vector<Value> operands = {};
  std::optional<Value> result = {};
  std::int64_t number = 0;
  std::string text = {};
  std::vector<Region> regions = {};
  Location where = {};
};

// Calls `visit` on each operation of the region, and then on those inside it.
template <typename AnyRegion, typename Visit>
void walk(AnyRegion& region, const Visit& visit) {
  for (auto& op : region.ops) {
    visit(op);
    for (auto& inner : op.regions) walk(inner, visit);
  }
}

// What an instruction does beyond its portable body.
enum class Effect : std::uint8_t {
  none,
  async_copy,       // its stores land some time before the wait for their group
  async_commit,     // closes a group of copies
  async_wait,       // until at most `Instruction::pending` groups are in flight
  grid_dependency,  // waits for the previous kernel of the stream
  hint,             // changes no result, and may be given any address
  // A barrier in shared memory, which is the first operand, goes through phases.
  barrier_init,    // (barrier, arrivals that end a phase)
  barrier_arrive,  // (barrier, bytes of bulk copies that the phase must also wait for); with -1, it does not arrive
  barrier_wait,    // (barrier, parity): until a phase of that parity has ended
  bulk_copy,       // (barrier, ...): its stores land some time before the end of the phase
  async_mma,       // its loads, and its reading of the first operand, happen some time before the wait for their group
  mma_commit,
  mma_wait,
};

// Assembly for targets that have the feature `needs`.
struct NativeForm {
  struct Piece {
    std::string text;
    std::optional<Value> operand = {};  // follows the text: an argument of the instruction, or `result`
  };
  static constexpr Value result{-1};

  std::string needs;
  std::vector<Piece> pieces = {};
  std::optional<Value> updates = {};  // the argument whose registers the result takes over
};

// A library entry, specialized for its operands' types and its constants.
struct Instruction {
  std::string name;
  bool whole_warp = false;  // all 32 lanes must run it together
  Effect effect = Effect::none;
  int pending = 0;
  bool pure = false;
  Region body = {};  // portable; its arguments are the operands, and it yields the result if there is one
  std::vector<NativeForm> forms = {};
};

struct Parameter {
  enum class Kind : std::uint8_t { scalar, tensor, dense_tensor, absent };

  std::string name;
  Kind kind = Kind::scalar;
  DType dtype = DType::int32;
  int rank = 0;
  std::vector<Value> values = {};  // the scalar; or the pointer, then the extents, then the strides

  bool read = false;
  bool written = false;
  bool used_early = false;  // before the kernel has waited for its predecessor
};

// Describes a matrix to the copy engine, which moves boxes of it. The host makes one at each launch.
struct TensorMap {
  Value handle;
  int parameter = 0;
  int box_rows = 0;  // or the matrix's, if it has fewer
  int box_size = 0;  // bytes in a row of the box
  bool swizzled = false;
};

struct Kernel {
  std::string name;
  std::vector<ValueInfo> values = {};
  std::vector<Parameter> parameters = {};
  std::vector<TensorMap> tensor_maps = {};
  std::vector<Instruction> instructions = {};
  Region setup = {};  // runs on the host at each launch: checks the arguments and yields the grid's three extents
  Region body = {};   // runs on each thread
  int threads = 1;
  int resident = 0;  // blocks that must fit on a multiprocessor together; 0 leaves that to its compiler
  int cluster = 1;   // blocks along the grid's first axis that can reach each other's shared memory
  std::int64_t shared_size = 0;
  std::int64_t local_size = 0;  // bytes for each thread
  bool waits_for_predecessor = false;

  [[nodiscard]] const ValueInfo& info(Value value) const { return values[value.id]; }
  [[nodiscard]] const Type& type(Value value) const { return info(value).type; }
  [[nodiscard]] const Instruction& callee(const Op& call) const { return instructions[call.number]; }

  // True if the operation may be dropped, repeated or moved wherever its operands are known.
  [[nodiscard]] bool is_pure(const Op& op) const;
  [[nodiscard]] bool is_pure(const Region& region) const;
};

}  // namespace bitlathe::ir
