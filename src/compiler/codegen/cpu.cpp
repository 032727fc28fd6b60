// C++ with the vector extension that GCC and Clang share. No access needs to be aligned.
#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/c_printer.hpp"
#include "compiler/codegen/codegen.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;
using ir::Type;

// The same arithmetic as base/types/small_floats.hpp.
constexpr std::string_view from_float16 = R"(float f16_to_f32(unsigned short x) {
  unsigned sign = (x & 0x8000u) << 16, rest = (x & 0x7fffu) << 13;
  if (rest < 0x400u << 13) return (x & 0x3ff) * (sign ? -0x1p-24f : 0x1p-24f);
  return bit_cast<float>(sign | (rest >= 0x7c00u << 13 ? rest | 0x7f800000u : rest + (112u << 23)));
})";
constexpr std::string_view to_float16 = R"(unsigned short f32_to_f16(float x) {
  unsigned sign = bit_cast<unsigned>(x) >> 16 & 0x8000u, rest = bit_cast<unsigned>(x) & 0x7fffffffu;
  if (rest >= 0x47800000u) return rest > 0x7f800000u ? 0x7fffu : sign | 0x7c00u;
  if (rest < 0x38800000u) return sign | (bit_cast<unsigned>(bit_cast<float>(rest) + 0.5f) & 0x7ffu);
  return sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;
})";
constexpr std::string_view from_bfloat16 =
    "float bf16_to_f32(unsigned short x) { return bit_cast<float>((unsigned)x << 16); }";
constexpr std::string_view to_bfloat16 = R"(unsigned short f32_to_bf16(float x) {
  unsigned bits = bit_cast<unsigned>(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
})";

class CpuPrinter final : public CPrinter {
 public:
  explicit CpuPrinter(const ir::Kernel& kernel) : CPrinter(kernel, {"__attribute__((always_inline)) inline", 64}) {
    helper("memcpy", "",
           "void memcpy(void* to, const void* from, unsigned long size) { __builtin_memcpy(to, from, size); }");
  }

  std::string print(const std::string& symbol) {
    std::string body;
    for (const ir::Parameter& parameter : kernel().parameters) {
      for (const ir::Value value : parameter.values) {
        // GCC would take a pointer that came through memcpy to reach local arrays too, and guard each loop for that.
        const Type type = kernel().type(value);
        const int place = value_count_++;
        body += text("  {} = {};\n", declare(value),
                     type.is_pointer() ? text("(({} const*)values)[{}]", type_name(type), place)
                                       : load(type, text("values + {}", place)));
      }
    }
    body += statements(kernel().body);
    constexpr std::string_view parameters = "const unsigned long long* values, int x, int y, int z";
    return text(
        "namespace {{\nnamespace {0}_parts {{\n{1}\ninline void block({2}) {{\n{3}}}\n}}\n}}\n"
        "extern \"C\" void {0}({2}) {{ {0}_parts::block(values, x, y, z); }}\n",
        symbol, definitions(), parameters, body);
  }

 private:
  std::string lane_type(Type type) { return type_name({type.dtype == DType::boolean ? DType::uint8 : type.dtype}); }

  std::string vector_type(Type type) override {
    const std::string name = text("{}x{}", short_name_of(type.dtype), type.lanes);
    return define(name, text("typedef {} {} __attribute__((vector_size({})));", lane_type(type), name, type.size()));
  }

  std::string load(Type type, const std::string& address) {
    helper("load", "template <class T>",
           "T load(const void* from) { T value; memcpy(&value, from, sizeof value); return value; }");
    return text("load<{}>({})", type_name(type), address);
  }

  std::string vector(const ir::Op& op, Type type) {
    if (std::ranges::count(op.operands, op.operands[0]) == type.lanes) {
      return text("({}){} - {}{{}}", lane_type(type), operand(op.operands[0]), type_name(type));
    }
    return text("{}{{{}}}", type_name(type), join(op.operands, ", ", [&](ir::Value value) { return whole(value); }));
  }

  std::string cast(const ir::Op& op, Type to) {
    if (to.lanes > 1) return text("__builtin_convertvector({}, {})", whole(op.operands[0]), type_name(to));
    const DType from = kernel().type(op.operands[0]).dtype;
    const bool is_half = from == DType::float16 || to.dtype == DType::float16;
    const std::string_view widen = is_half ? from_float16 : from_bfloat16;
    const std::string_view narrow = is_half ? to_float16 : to_bfloat16;
    bit_cast(to, "");
    const std::string name = text("{}_to_{}", short_name_of(from), short_name_of(to.dtype));
    return text("{}({})", helper(name, "", from == DType::float32 ? narrow : widen), whole(op.operands[0]));
  }

  // A local tile's own elements are plain variables, which the compiler can keep in registers.
  [[nodiscard]] bool is_plain(ir::Value pointer) const { return plain_.contains(pointer); }

  std::string special(const ir::Op& op) override {
    const Type type = op.result ? kernel().type(*op.result) : Type{};
    switch (op.code) {
      case OpCode::cast: return cast(op, type);
      case OpCode::vector: return vector(op, type);
      case OpCode::extract: return text("({}){}[{}]", type_name(type), operand(op.operands[0]), op.number);
      case OpCode::block_index: return {"xyz"[op.number]};
      case OpCode::allocate: return "";  // a block is one thread, so shared memory is local memory
      case OpCode::load: return is_plain(op.operands[0]) ? pointee(op.operands[0]) : load(type, whole(op.operands[0]));
      case OpCode::store:
        if (is_plain(op.operands[0])) return text("{} = {}", pointee(op.operands[0]), whole(op.operands[1]));
        helper("store", "template <class T>", "void store(void* to, T value) { memcpy(to, &value, sizeof value); }");
        return text("store<{}>({}, {})", type_name(kernel().type(op.operands[1])), whole(op.operands[0]),
                    whole(op.operands[1]));
      case OpCode::atomic: return swap_loop(op, "__sync_val_compare_and_swap");
      case OpCode::fence: return "__atomic_thread_fence(__ATOMIC_ACQ_REL)";
      case OpCode::print:
        define("dprintf", R"(extern "C" int dprintf(int, const char*, ...);)");
        return text("dprintf(1, {})", printf_arguments(op));
      case OpCode::assertion:
        return text("if (!{}) return __atomic_store_n((unsigned long long*)values + {}, {}, __ATOMIC_RELAXED)",
                    operand(op.operands[0]), value_count_, ++assertion_count_);
      default: throw compile_error(op.where, text("a CPU has no '{}'", name_of(op.code)));
    }
  }

  std::string assembly(const ir::Instruction& instruction) override {
    if (instruction.forms[0].is_expression) {
      const auto is_narrow = [&](ir::Value value) {
        return !kernel().type(value).is_pointer() && is_narrow_float(kernel().type(value).dtype);
      };
      for (const auto& values : {instruction.body.arguments, instruction.body.yields}) {
        if (std::ranges::any_of(values, is_narrow))
          throw type_error("T.cxx in {} can take and give no float under 32 bits; use its bits, or a float32",
                           instruction.name);
      }
      return (instruction.body.yields.empty() ? "" : "result = ") +
             form_expression(instruction, [&](ir::Value value) { return whole(value); });
    }
    const bool is_arm = instruction.forms[0].needs[0] == "neon";
    return form_assembly(instruction, is_arm ? "%" : "%{}|", [&](Type type, const std::string& value) {
      const char* vector_register = is_arm ? "w" : "v";
      if (type.is_pointer()) return std::pair("m", "*" + value);
      if (!is_arm && type.lanes > 1 && type.size() == 8)  // Clang has no SSE register for such a vector
        return std::pair(vector_register, text("__builtin_bit_cast(double, {})", value));
      return std::pair(type.lanes > 1 || is_float(type.dtype) ? vector_register : "r", value);
    });
  }

  int value_count_ = 0;
  int assertion_count_ = 0;
  std::set<ir::Value> plain_ = [&] {
    std::set<ir::Value> pointers;
    walk(kernel().body, [&](const ir::Op& op) {
      if (op.result &&
          (op.code == OpCode::allocate || (op.code == OpCode::offset && pointers.contains(op.operands[0])))) {
        pointers.insert(*op.result);
      }
    });
    return pointers;
  }();
};

}  // namespace

std::string cpu_source(const ir::Kernel& kernel, const std::string& symbol) { return CpuPrinter(kernel).print(symbol); }

}  // namespace bitlathe::codegen
