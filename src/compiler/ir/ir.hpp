// The tile IR: values in SSA form, and operations in nested regions. What changes over time lives in local memory, so
// loops and branches yield nothing.
//
// It has two levels. Most operations are one thread's. Those on tiles are a whole block's, and `lower_tiles` turns them
// into the others.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/layout/spread.hpp"
#include "base/support/source.hpp"
#include "bitlathe/array.hpp"

namespace bitlathe::ir {

// One lane of a number: its bit pattern, padded with zeros.
using Bits = std::uint64_t;

// A fragment is a tile that is spread over the registers of a block's threads.
enum class Space : std::uint8_t { value, global, shared, local, fragment };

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
  int tile = -1;                      // of the pointer to a whole tile: its place in `Kernel::tiles`
};

// What the passes know and decide of a tile, or of the elements that an operation runs over.
struct Tile {
  Shape shape;
  std::optional<Spread> spread = {};  // of a fragment or an operation
  bool plain = false;                 // shared memory that stays row-major and keeps its place
  int span = 0;                       // or else the bytes of a row that are swizzled together, if any
  int stages = 1;                     // buffers, which a pipelined loop fills in turn
  bool has_producer = false;          // a warp that does nothing but fill it

  [[nodiscard]] std::int64_t count() const;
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
  element,       // (tile, indices...): its address
  peer,          // (shared pointer, rank): the same place in another block of the cluster
  // Memory.
  allocate,  // `number` elements
  load,      // (pointer)
  store,     // (pointer, value)
  atomic,    // (pointer, value): combines them by the OpCode `number`, and gives what was there. `equal`
             // stores the value only in place of a third operand's
  // Control.
  for_loop,     // (begin, end), in steps of `number`; the region's argument is the counter
  while_loop,   // the first region yields the condition, the second is the body
  if_else,      // (condition)
  call,         // instruction `number`
  assertion,    // (condition, a value for each hole in `text`...)
  print,        // (a value for each hole in `text`...), each of 64 bits
  check_index,  // (index, extent) of axis `number` of the tensor named `text`; only the simulator gets these
  // On tiles. Each runs over the elements of `Kernel::tiles[number]`.
  parallel,  // the region's arguments are an element's indices
  copy,      // see CopyOperand
  gemm,      // see GemmOperand; `text` names the method
  decode,    // (bytes of 4-bit codes, target, and perhaps a scale for each row); `text` names their format
  reduce,    // (source, target, identity); the region combines two numbers
  // (tiles...), of which the first is a fragment. Each thread runs the region once, whose arguments point at the tiles'
  // cells. The fragments have their spreads already; shared tiles stay row-major, and are only read.
  per_thread,
  // Between threads.
  shuffle,  // (value, lane)
  sync_warp,
  fence,           // orders a thread's accesses for the whole device
  barrier,         // of the first `number` threads; with 0, of all
  cluster_arrive,  // with the number 1 it orders no memory, and says only that the block has started
  cluster_wait,
};

std::string_view name_of(OpCode code);
constexpr bool is_binary(OpCode code) { return code <= OpCode::less_equal; }
constexpr bool is_comparison(OpCode code) { return code >= OpCode::equal && code <= OpCode::less_equal; }
constexpr bool is_on_tiles(OpCode code) { return code >= OpCode::parallel && code <= OpCode::per_thread; }

// One side may be a global tensor. Then its window follows: a start, an extent and a stride for each axis. `chunk` is
// how many of its elements are sure to be aligned neighbours.
enum CopyOperand : std::uint8_t { copy_source, copy_target, copy_fill, copy_chunk, copy_window };
// `warps_m` is how many warps lie along the rows, or 0 if that is left open. `reading` is the place in
// kernels/tiles/gemm.py's `READINGS` of what the operands' bits mean.
enum GemmOperand : std::uint8_t { gemm_a, gemm_b, gemm_accumulator, gemm_transpose_b, gemm_warps_m, gemm_reading };

// The text of a `parallel` that only hands a tile to a name which a run-time branch or loop sets.
inline constexpr std::string_view carrying = "carrying";

// The text of a `copy` whose window is known to lie inside its tensor, with a last stride of 1.
inline constexpr std::string_view inside = "inside";

// Stands for a value in the text of an assertion or a print.
inline constexpr char hole = '\0';

// What the target's compiler is told of a loop. In full, its arrays become registers; never, it is compiled sooner.
enum class Unrolling : std::uint8_t { open, full, never };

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
  int stages = 1;  // of a loop: how many turns' copies may be under way
  Unrolling unrolling = Unrolling::open;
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
  proxy_fence,  // lets `async_mma` see the stores of threads that came before it
};

// Assembly for targets that have all the features of `needs`.
struct NativeForm {
  struct Piece {
    std::string text;
    std::optional<Value> operand = {};  // follows the text: an argument of the instruction, or `result`
  };
  static constexpr Value result{-1};

  std::vector<std::string> needs;
  std::vector<Piece> pieces = {};
  std::optional<Value> updates = {};  // the argument whose registers the result takes over
  bool is_expression = false;         // of the target's C, and not assembly
};

// A library entry, specialized for its operands' types and its constants.
struct Instruction {
  std::string name;
  bool whole_warp = false;  // all its lanes must run it together
  Effect effect = Effect::none;
  int pending = 0;
  bool pure = false;
  bool is_opaque = false;  // its body only gives the result's type
  Region body = {};        // portable; its arguments are the operands, and it yields the result if there is one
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
  bool aligned = false;     // the kernel may count on `has_aligned_rows`; once it is lowered, it does
};

// Describes a tensor to TMA, which moves boxes of it. The host makes one at each launch.
struct TensorMap {
  Value handle;
  int parameter = 0;
  int box_rows = 0;  // with two axes, no more than the matrix has
  int box_size = 0;  // bytes in a row of the box
  int swizzle = 0;   // 32, 64 or 128 bytes, or none
  int axes = 2;      // or 4, of which a box has one element along the outer two
};

struct Kernel {
  std::string name;
  std::vector<ValueInfo> values = {};
  std::vector<Parameter> parameters = {};
  std::vector<TensorMap> tensor_maps = {};
  std::vector<Instruction> instructions = {};
  std::vector<Tile> tiles = {};
  Region setup = {};  // runs on the host at each launch: checks the arguments and yields the grid's three extents
  Region body = {};   // runs on each thread
  int threads = 1;
  int warp_size = 32;
  int resident = 0;  // blocks that must fit on a multiprocessor together; 0 leaves that to its compiler
  int cluster = 1;   // blocks along the grid's first axis that can reach each other's shared memory
  std::map<std::string, bool> ran_native = {};  // for each instruction that it calls, once they are selected
  std::int64_t shared_size = 0;
  std::int64_t local_size = 0;  // bytes for each thread
  bool has_dependent_launch_wait = false;
  bool may_specialize = true;  // whether producer warps may be added

  [[nodiscard]] const ValueInfo& info(Value value) const { return values[value.id]; }
  [[nodiscard]] const Type& type(Value value) const { return info(value).type; }
  [[nodiscard]] const Instruction& callee(const Op& call) const { return instructions[call.number]; }
  [[nodiscard]] bool is_tile(Value value) const { return info(value).tile >= 0; }
  [[nodiscard]] const Tile& tile(Value value) const { return tiles[info(value).tile]; }
  Tile& tile(Value value) { return tiles[info(value).tile]; }

  // True if the operation may be dropped, repeated or moved wherever its operands are known.
  [[nodiscard]] bool is_pure(const Op& op) const;
  [[nodiscard]] bool is_pure(const Region& region) const;
};

}  // namespace bitlathe::ir
