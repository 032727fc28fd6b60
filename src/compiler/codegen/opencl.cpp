// OpenCL C 1.2. Only a kernel for Intel's GPUs has sub-groups, which are its warps.
#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/codegen/group_printer.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;
using ir::Type;

constexpr Dialect opencl_c{.qualifiers = "static inline", .line_size = 16, .long_integer = "long", .early = ""};

// Of a vector's lanes, and of what is in memory.
constexpr std::array<std::string_view, dtype_count> lane_names{"uchar",  "char",  "uchar",  "short", "ushort",
                                                               "int",    "uint",  "long",   "ulong", "ushort",
                                                               "ushort", "float", "double", "uchar", "uchar"};

std::string built_in(Type type) {
  return text("{}{}", lane_names.at(static_cast<int>(type.dtype)), type.lanes > 1 ? std::to_string(type.lanes) : "");
}

class OpenClPrinter final : public GroupPrinter {
 public:
  explicit OpenClPrinter(const ir::Kernel& kernel) : GroupPrinter(kernel, opencl_c) {}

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
    if (shared_bytes() > 0) body += text("  __local uchar shared[{}] __attribute__((aligned(128)));\n", shared_bytes());
    body += block();
    // The hint keeps Intel's runtime from making vectors of threads, which takes it long and can crash it.
    const bool has_warps = passes::has(kernel().body, [&](const ir::Op& op) { return is_for_a_warp(op); });
    return text(
        "#pragma OPENCL FP_CONTRACT OFF\n{}\n__kernel __attribute__((reqd_work_group_size({}, 1, 1), {}))\n"
        "void {}({}) {{\n{}}}\n",
        definitions(), kernel().threads,
        has_warps ? text("intel_reqd_sub_group_size({})", kernel().warp_size) : "vec_type_hint(float4)", symbol,
        join(parameters, ", "), body);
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
    if (size_of(dtype) == 2) return swap_half(op, compare_and_swap());
    if (is_long || is_swap(op) || is_float(dtype)) return swap_loop(op, is_long ? "atom_cmpxchg" : "atomic_cmpxchg");
    const auto code = static_cast<OpCode>(op.number);
    return text("atomic_{}({}, {})",
                code == OpCode::add       ? "add"
                : code == OpCode::minimum ? "min"
                                          : "max",
                whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string shuffle(const ir::Op& op, Type type) {
    define("sub-group shuffle", "uint __attribute__((overloadable, convergent)) intel_sub_group_shuffle(uint, uint);");
    const std::string name = text("shuffle_{}", built_in(type));
    helper(name, "",
           text(R"({0} {1}({0} value, int lane) {{
  union {{ {0} value; uint words[{2}]; }} bits = {{value}};
  for (int i = 0; i < {2}; ++i) bits.words[i] = intel_sub_group_shuffle(bits.words[i], (uint)lane % {3});
  return bits.value;
}})",
                built_in(type), name, (type.size() + 3) / 4, kernel().warp_size));
    return text("{}({}, {})", name, whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string compare_and_swap() override { return "atomic_cmpxchg"; }

  std::string intrinsic(const ir::Op& op) override {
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
      case OpCode::atomic: return atomic(op, type.dtype);
      case OpCode::fence: throw compile_error(op.where, "OpenCL 1.2 orders no memory between blocks; use two kernels");
      case OpCode::print: return text("printf({})", printf_arguments(op));
      case OpCode::shuffle: return shuffle(op, type);
      case OpCode::sync_warp:
        define("sub-group barrier",
               "void __attribute__((overloadable, convergent)) sub_group_barrier(cl_mem_fence_flags);");
        return "sub_group_barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)";
      case OpCode::barrier: return "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)";
      default: throw compile_error(op.where, text("OpenCL has no '{}'", name_of(op.code)));
    }
  }

  // Intel's compiler has the functions of cl_intel_subgroup_matrix_multiply_accumulate, but may not declare them.
  void declare_what_is_needed(const ir::NativeForm& form) {
    if (std::ranges::count(form.needs, "fp16") > 0) define("halves", "#pragma OPENCL EXTENSION cl_khr_fp16 : enable");
    for (const char* kind : {"f16", "bf16"}) {
      const std::string name = text("intel_sub_group_{0}_{0}_matrix_mad_k16", kind);
      if (form.pieces[0].text.find(name) == std::string::npos) continue;
      define(name, text("float8 __attribute__((overloadable, convergent)) {}({}8, int8, float8);", name,
                        kernel().warp_size == 8 ? "int" : "short"));
    }
  }

  std::string assembly(const ir::Instruction& instruction) override {
    if (!instruction.forms[0].is_expression)
      return form_assembly(instruction, "%", [](Type, const std::string& value) { return std::pair("rw", value); });
    declare_what_is_needed(instruction.forms[0]);
    return (instruction.body.yields.empty() ? "" : "result = ") +
           form_expression(instruction, [&](ir::Value value) { return whole(value); });
  }
};

}  // namespace

std::string opencl_source(const ir::Kernel& kernel, const std::string& symbol) {
  return OpenClPrinter(kernel).print(symbol);
}

}  // namespace bitlathe::codegen
