// CUDA C++ for NVRTC. A vector is a struct of 32-bit registers, as PTX wants its operands.
#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/c_printer.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/print.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;
using ir::Type;

// The type of the registers that hold a value.
Type register_of(Type type) {
  if (type.lanes == 1 || size_of(type.dtype) >= 4) return type.scalar();
  return {type.size() == 2 ? DType::uint16 : DType::uint32};
}

int register_count(Type type) { return type.size() / register_of(type).size(); }

std::string register_at(const std::string& value, Type type, int position) {
  return register_count(type) == 1 ? value : text("{}.r[{}]", value, position);
}

char constraint_of(Type type) {
  const Type held = register_of(type);
  if (held.dtype == DType::float32 || held.dtype == DType::float64) return held.size() == 4 ? 'f' : 'd';
  if (held.size() == 8) return 'l';
  return held.size() == 2 ? 'h' : 'r';
}

class CudaPrinter final : public CPrinter {
 public:
  explicit CudaPrinter(const ir::Kernel& kernel) : CPrinter(kernel, {"__device__ __forceinline__", 16}) {}

  std::string print(const std::string& symbol) {
    std::vector<std::string> lines;
    for (const ir::Parameter& parameter : kernel().parameters) {
      if (!parameter.values.empty())
        lines.push_back(join(parameter.values, ", ", [&](ir::Value value) { return declare(value); }));
    }
    std::string body;
    for (const ir::TensorMap& map : kernel().tensor_maps) {
      define("TensorMap", "struct alignas(128) TensorMap { unsigned char opaque[128]; };");
      lines.push_back(text("const __grid_constant__ TensorMap map{}", lines.size()));
      body += text("  {} = (unsigned char*)&map{};\n", declare(map.handle), lines.size() - 1);
    }
    // A shared address includes the block's place in its cluster, which ptxas would read again in each turn of a ring.
    if (!kernel().tensor_maps.empty() && kernel().shared_size > 0) {
      body +=
          "  unsigned char* const shared = (unsigned char*)__cvta_shared_to_generic(\n"
          "      __shfl_sync(~0u, (unsigned)__cvta_generic_to_shared(::shared), 0));\n";
    }
    body += statements(kernel().body);
    const std::string bounds =
        text("{}{}", kernel().threads, kernel().resident > 0 ? text(", {}", kernel().resident) : "");
    const std::string cluster = kernel().cluster > 1 ? text(" __cluster_dims__({}, 1, 1)", kernel().cluster) : "";
    return text("{}\nextern \"C\" __global__ void __launch_bounds__({}){} {}(\n    {}) {{\n{}}}\n", definitions(),
                bounds, cluster, symbol, join(lines, ",\n    "), body);
  }

 private:
  std::string vector_type(Type type) override {
    std::string held = type_name(register_of(type));
    if (register_count(type) == 1) return held;
    const std::string name = text("{}x{}", short_name_of(type.dtype), type.lanes);
    return define(name, text("struct alignas({}) {} {{ {} r[{}]; }};", std::min(type.size(), 16), name, held,
                             register_count(type)));
  }

  std::string vector(const ir::Op& op, Type type) {
    const int width = 8 * size_of(type.dtype);
    const int per_register = type.lanes / register_count(type);
    std::vector<std::string> registers(register_count(type));
    for (int lane = 0; lane < type.lanes; ++lane) {
      std::string& held = registers[lane / per_register];
      if (per_register == 1) {
        held = whole(op.operands[lane]);
      } else {
        held += text("{}(unsigned)(unsigned {}){} << {}", held.empty() ? "" : " | ", width == 8 ? "char" : "short",
                     operand(op.operands[lane]), lane % per_register * width);
      }
    }
    if (registers.size() == 1) return text("({})({})", type_name(type), registers[0]);
    return text("{}{{{{{}}}}}", type_name(type), join(registers, ", "));
  }

  std::string extract(const ir::Op& op) {
    const Type type = kernel().type(op.operands[0]);
    const int per_register = type.lanes / register_count(type);
    const int lane = static_cast<int>(op.number);
    std::string held = register_at(operand(op.operands[0]), type, lane / per_register);
    if (per_register == 1) return held;
    const int shift = lane % per_register * 8 * size_of(type.dtype);
    return text("({})({} >> {}{})", type_name(type.scalar()), held, shift, type.dtype == DType::boolean ? " & 1" : "");
  }

  std::string narrow_cast(const ir::Op& op, DType to) {
    const DType from = kernel().type(op.operands[0]).dtype;
    if (from == DType::bfloat16) return bit_cast({to}, text("(unsigned){} << 16", operand(op.operands[0])));
    const std::string name = text("{}_to_{}", short_name_of(from), short_name_of(to));
    helper(name, "",
           text(R"({0} {1}({2} x) {{ {0} y; asm("cvt{3}.{4}.{5} %0, %1;" : "={6}"(y) : "{7}"(x)); return y; }})",
                type_name({to}), name, type_name({from}), to == DType::float32 ? "" : ".rn", short_name_of(to),
                short_name_of(from), constraint_of({to}), constraint_of({from})));
    return text("{}({})", name, whole(op.operands[0]));
  }

  std::string shuffle(const ir::Op& op) {
    helper("shuffle", "template <class T>", R"(T shuffle(T value, int lane) {
  unsigned words[(sizeof value + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
  for (unsigned& word : words) word = __shfl_sync(0xffffffffu, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
})");
    return text("shuffle({}, {})", whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string peer(const ir::Op& op) {
    helper("peer", "template <class T>", R"(T* peer(T* local, int rank) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(local), "r"(rank));
  return other;
})");
    return text("peer({}, {})", whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string atomic(const ir::Op& op, DType dtype) {
    const auto code = static_cast<OpCode>(op.number);
    if (is_swap(op) || (code == OpCode::add ? dtype == DType::int64 : is_float(dtype)))
      return swap_loop(op, "atomicCAS");
    return text("atomic{}({}, {})",
                code == OpCode::add       ? "Add"
                : code == OpCode::minimum ? "Min"
                                          : "Max",
                whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string special(const ir::Op& op) override {
    const Type type = op.result ? kernel().type(*op.result) : Type{};
    switch (op.code) {
      case OpCode::cast: return narrow_cast(op, type.dtype);
      case OpCode::vector: return vector(op, type);
      case OpCode::extract: return extract(op);
      case OpCode::thread_index: return "(int)threadIdx.x";
      case OpCode::block_index: return text("(int)blockIdx.{}", "xyz"[op.number]);
      case OpCode::peer: return peer(op);
      case OpCode::allocate:
        define("shared", "extern __shared__ __align__(1024) unsigned char shared[];");
        return text("({})(shared + {})", type_name(type), shared_offset(op));
      case OpCode::load: return pointee(op.operands[0]);
      case OpCode::store: return text("{} = {}", pointee(op.operands[0]), whole(op.operands[1]));
      case OpCode::shuffle: return shuffle(op);
      case OpCode::fence: return R"(asm volatile("fence.acq_rel.gpu;" ::: "memory"))";
      case OpCode::sync_warp: return "__syncwarp()";
      case OpCode::atomic: return atomic(op, type.dtype);
      case OpCode::print: return text("printf({})", printf_arguments(op));
      case OpCode::assertion:
        define("__assertfail",
               R"(extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);)");
        return text(R"(if (!{}) __assertfail({}, "", 0, "", 1))", operand(op.operands[0]), quoted(ir::failure_of(op)));
      case OpCode::barrier:
        return op.number == 0 ? "__syncthreads()" : text(R"(asm volatile("bar.sync 1, {};" ::: "memory"))", op.number);
      case OpCode::cluster_arrive:
        return text(R"(asm volatile("barrier.cluster.arrive{};" ::: "memory"))", op.number != 0 ? ".relaxed" : "");
      case OpCode::cluster_wait: return R"(asm volatile("barrier.cluster.wait;" ::: "memory"))";
      default: throw compile_error(op.where, text("CUDA has no '{}'", name_of(op.code)));
    }
  }

  // Adds a value's registers to the operands of an asm statement, and returns what names them in its text.
  static std::string bind(std::vector<std::string>& operands, std::string_view modifier, const std::string& value,
                          Type type) {
    std::vector<std::string> names;
    for (int position = 0; position < (type.is_pointer() ? 1 : register_count(type)); ++position) {
      names.push_back(text("%{}", operands.size()));
      if (type.space == ir::Space::shared) {
        operands.push_back(text("\"r\"((unsigned)__cvta_generic_to_shared({}))", value));
      } else if (type.is_pointer()) {
        operands.push_back(text("\"l\"({})", value));
      } else {
        operands.push_back(text("\"{}{}\"({}{})", modifier, constraint_of(type), type.size() == 1 ? "(int)" : "",
                                register_at(value, type, position)));
      }
    }
    return names.size() == 1 ? names[0] : text("{{{}}}", join(names, ", "));
  }

  std::string assembly(const ir::Instruction& instruction) override {
    const ir::NativeForm& form = instruction.forms[0];
    std::vector<std::string> operands;
    std::map<ir::Value, std::string> names;
    bool is_narrow = false;  // a result of one byte, for which there is no register
    for (const ir::Value result : instruction.body.yields) {
      is_narrow = kernel().type(result).size() == 1;
      names[ir::NativeForm::result] = bind(operands, form.updates ? "+" : "=", is_narrow ? "word" : "result",
                                           is_narrow ? Type{DType::int32} : kernel().type(result));
      if (form.updates) names[*form.updates] = names[ir::NativeForm::result];
    }
    const std::size_t outputs = operands.size();
    std::string pattern;
    bool touches_memory = instruction.effect != ir::Effect::none && instruction.effect != ir::Effect::hint;
    for (const auto& [words, value] : form.pieces) {
      for (const char c : words) pattern += c == '%' ? "%%" : std::string(1, c);
      if (!value) continue;
      if (!names.contains(*value)) {
        names[*value] = bind(operands, "", whole(*value), kernel().type(*value));
        touches_memory |= kernel().type(*value).is_pointer() && instruction.effect != ir::Effect::hint;
      }
      pattern += names[*value];
    }
    const std::string statement =
        text("asm{}({}\n      : {}\n      : {}{})", instruction.pure ? "" : " volatile", quoted(pattern),
             join(std::span(operands).first(outputs), ", "), join(std::span(operands).subspan(outputs), ", "),
             touches_memory ? "\n      : \"memory\"" : "");
    return is_narrow ? text("int word{};\n  {};\n  result = word", form.updates ? " = result" : "", statement)
                     : statement;
  }
};

}  // namespace

std::string cuda_source(const ir::Kernel& kernel, const std::string& symbol) {
  return CudaPrinter(kernel).print(symbol);
}

}  // namespace bitlathe::codegen
