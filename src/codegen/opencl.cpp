// OpenCL C 1.2, with no sub-groups and no arithmetic on halves.
#include <algorithm>

#include "codegen/c_printer.hpp"
#include "codegen/codegen.hpp"
#include "passes/uses.hpp"
#include "support/text.hpp"
#include "types/dtype.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;
using ir::Type;

constexpr Dialect opencl_c{.qualifiers = "static inline", .line_size = 16, .long_integer = "long"};

constexpr const char* full_barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)";

// Of a vector's lanes, and of what is in memory.
constexpr std::array<std::string_view, dtype_count> lane_names{"uchar",  "char",  "uchar",  "short", "ushort",
                                                               "int",    "uint",  "long",   "ulong", "ushort",
                                                               "ushort", "float", "double", "uchar", "uchar"};

std::string built_in(Type type) {
  return text("{}{}", lane_names.at(static_cast<int>(type.dtype)), type.lanes > 1 ? std::to_string(type.lanes) : "");
}

class OpenClPrinter final : public CPrinter {
 public:
  explicit OpenClPrinter(const ir::Kernel& kernel) : CPrinter(kernel, opencl_c) {
    walk(kernel.body, [&](const ir::Op& op) {
      may_fail_ |= op.code == OpCode::assertion;
      const bool is_fixed = op.code == OpCode::offset
                                ? fixed_.contains(op.operands[0]) && kernel.info(op.operands[1]).constant
                                : op.code == OpCode::allocate && kernel.type(*op.result).space == ir::Space::local;
      if (is_fixed) fixed_.insert(*op.result);
    });
  }

  std::string print(const std::string& symbol) {
    std::vector<std::string> parameters;
    std::string body;
    for (const ir::Parameter& parameter : kernel().parameters) {
      for (const ir::Value value : parameter.values) {
        const Type type = kernel().type(value);
        if (!type.is_pointer()) {
          const std::string declaration = declare(value);
          parameters.push_back(type.dtype == DType::boolean ? "uchar " + whole(value) : declaration);
          continue;
        }
        parameters.push_back(text("\n    __global uchar* buffer{0}, long start{0}", parameters.size()));
        body += text("  {0} = ({1})(buffer{2} + start{2});\n", declare(value), type_name(type), parameters.size() - 1);
      }
    }
    parameters.emplace_back("\n    __global int* failure");
    if (kernel().shared_size > 0)
      body += text("  __local uchar shared[{}] __attribute__((aligned(128)));\n", kernel().shared_size);
    if (may_fail_) body += "  bool sound = true;\n  __local int stops;\n";
    body += statements(kernel().body);
    // The hint keeps Intel's runtime from making vectors of threads, which takes it long and can crash it.
    return text(
        "#pragma OPENCL FP_CONTRACT OFF\n{}\n__kernel __attribute__((reqd_work_group_size({}, 1, 1), "
        "vec_type_hint(float4)))\n"
        "void {}({}) {{\n{}}}\n",
        definitions(), kernel().threads, symbol, join(parameters, ", "), body);
  }

 private:
  std::string vector_type(Type type) override { return built_in(type); }

  // Memory is reused as other types, and a vector in it is aligned to at most 16 bytes.
  std::string pointer_type(Type type) override {
    const std::string name = text("any{}", built_in(type));
    define(name, text("typedef {} __attribute__((may_alias, aligned({}))) {};", built_in(type),
                      std::min(type.size(), 16), name));
    return text("{}{}*",
                type.space == ir::Space::global   ? "__global "
                : type.space == ir::Space::shared ? "__local "
                                                  : "",
                name);
  }

  std::string bit_cast(Type to, const std::string& value) override { return text("as_{}({})", built_in(to), value); }

  std::string cast(const ir::Op& op, Type to) {
    const Type from = kernel().type(op.operands[0]);
    const std::string value = whole(op.operands[0]);
    if (!is_narrow_float(from.dtype) && !is_narrow_float(to.dtype)) return text("convert_{}({})", built_in(to), value);
    if (from.dtype == DType::bfloat16)
      return bit_cast(to, text("convert_{}({}) << 16", built_in(to.with(DType::uint32)), value));
    const std::string lanes = to.lanes > 1 ? std::to_string(to.lanes) : "";
    const std::string name =
        text("{}_to_{}{}", short_name_of(from.dtype), short_name_of(to.dtype), to.lanes > 1 ? "x" + lanes : "");
    const std::string steps =
        from.dtype == DType::float16 ? text("return vload_half{}(0, (const half*)&x);", lanes)
        : to.dtype == DType::float16
            ? "ushort y; vstore_half_rte(x, 0, (half*)&y); return x != x ? 0x7fffu : y;"
            : "uint bits = as_uint(x); return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;";
    helper(name, "", text("{} {}({} x) {{ {} }}", built_in(to), name, built_in(from), steps));
    return text("{}({})", name, value);
  }

  std::string atomic(const ir::Op& op, DType dtype) {
    const bool is_long = size_of(dtype) == 8;
    if (is_long) {
      define("long atomics", "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable");
    }
    if (is_long || is_float(dtype)) return swap_loop(op, is_long ? "atom_cmpxchg" : "atomic_cmpxchg");
    const auto code = static_cast<OpCode>(op.number);
    return text("atomic_{}({}, {})",
                code == OpCode::add       ? "add"
                : code == OpCode::minimum ? "min"
                                          : "max",
                whole(op.operands[0]), whole(op.operands[1]));
  }

  // A thread cannot leave while others wait for it at a barrier. So after a failed assertion it stops using memory, and
  // leaves the loops that have no barrier. A `while` that has one, and so might never end, is left by all together.
  std::string turn_start(const ir::Op& loop, std::string_view margin) override {
    const auto has_barrier = [](const ir::Region& region) {
      return passes::has(region, [](const ir::Op& op) { return op.code == OpCode::barrier; });
    };
    if (!may_fail_ || loop.unrolling == ir::Unrolling::full) return {};
    if (std::ranges::none_of(loop.regions, has_barrier)) return text("{}  if (!sound) break;\n", margin);
    if (loop.code == OpCode::for_loop) return {};
    return text("{0}  {1};\n{0}  if (get_local_id(0) == 0) stops = *failure;\n{0}  {1};\n{0}  if (stops) return;\n",
                margin, full_barrier);
  }

  // Variables and the elements that constants name are safe.
  std::string guarded(const ir::Op& op, const std::string& access) {
    if (!may_fail_ || fixed_.contains(op.operands[0])) return access;
    return op.result ? text("sound ? {} : ({})0", access, type_name(kernel().type(*op.result)))
                     : "if (sound) " + access;
  }

  std::string special(const ir::Op& op) override {
    const Type type = op.result ? kernel().type(*op.result) : Type{};
    switch (op.code) {
      case OpCode::cast: return cast(op, type);
      case OpCode::vector:
        if (std::ranges::count(op.operands, op.operands[0]) == type.lanes)
          return text("({})(({}){})", built_in(type), built_in(type.scalar()), operand(op.operands[0]));
        return text("({})({})", built_in(type), join(op.operands, ", ", [&](ir::Value value) { return whole(value); }));
      case OpCode::extract: return text("{}.s{:x}", operand(op.operands[0]), op.number);
      case OpCode::thread_index: return "(int)get_local_id(0)";
      case OpCode::block_index: return text("(int)get_group_id({})", op.number);
      case OpCode::allocate: return text("({})(shared + {})", type_name(type), shared_offset(op));
      case OpCode::load: return guarded(op, pointee(op.operands[0]));
      case OpCode::store: return guarded(op, text("{} = {}", pointee(op.operands[0]), whole(op.operands[1])));
      case OpCode::atomic: return guarded(op, atomic(op, type.dtype));
      case OpCode::print: return text("printf({})", printf_arguments(op));
      case OpCode::assertion:
        return text("if (sound && !{}) sound = false, atomic_cmpxchg(failure, 0, {})", operand(op.operands[0]),
                    ++assertion_count_);
      case OpCode::barrier: return full_barrier;
      default: throw compile_error(op.where, text("OpenCL has no '{}'", name_of(op.code)));
    }
  }

  // Its native form is an expression.
  std::string assembly(const ir::Instruction& instruction) override {
    return (instruction.body.yields.empty() ? "" : "result = ") +
           join(instruction.forms[0].pieces, "", [&](const ir::NativeForm::Piece& piece) {
             return piece.text + (!piece.operand                            ? ""
                                  : piece.operand == ir::NativeForm::result ? "result"
                                                                            : whole(*piece.operand));
           });
  }

  bool may_fail_ = false;
  std::set<ir::Value> fixed_;
  int assertion_count_ = 0;
};

}  // namespace

std::string opencl_source(const ir::Kernel& kernel, const std::string& symbol) {
  return OpenClPrinter(kernel).print(symbol);
}

}  // namespace bitlathe::codegen
