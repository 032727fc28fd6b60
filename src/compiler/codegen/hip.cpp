// HIP for Clang and hiprtc alike. It uses Clang's builtins, and none of ROCm's headers or device libraries.
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/clang_printer.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;
using ir::Type;

class HipPrinter final : public ClangPrinter {
 public:
  explicit HipPrinter(const ir::Kernel& kernel)
      : ClangPrinter(kernel, {"__attribute__((device, always_inline)) inline", 16}) {}

  std::string print(const std::string& symbol) {
    const std::string parameters = declared_parameters();
    const std::string shared =
        text("  __attribute__((shared, aligned(128))) unsigned char shared[{}];\n", shared_bytes());
    const std::string body = block();
    return text(
        "#pragma clang fp contract(off)\nnamespace parts {{\n{0}\n"
        "extern \"C\" __attribute__((global, amdgpu_flat_work_group_size({1}, {1}))) void {2}({3}) {{\n{4}{5}}}\n}}\n",
        definitions(), kernel().threads, symbol, parameters, shared_bytes() > 0 ? shared : "", body);
  }

 private:
  std::string compare_and_swap() override {
    return helper("compare_and_swap", "template <class T, class Expected, class Wanted>",
                  R"(T compare_and_swap(T* place, Expected expected, Wanted wanted) {
  T found = expected;
  __hip_atomic_compare_exchange_strong(place, &found, (T)wanted, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return found;
})");
  }

  std::string atomic(const ir::Op& op, DType dtype) {
    if (is_swap(op) || is_float(dtype)) return swap_loop(op, compare_and_swap());
    return text("__hip_atomic_fetch_{}({}, {}, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)",
                name_of(static_cast<OpCode>(op.number)).substr(0, 3), whole(op.operands[0]), whole(op.operands[1]));
  }

  std::string shuffle(const ir::Op& op) {
    helper("shuffle", "template <class T>", R"(T shuffle(T value, int lane) {
  int words[(sizeof value + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof value);
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
})");
    return text("shuffle({}, {} & {})", whole(op.operands[0]), operand(op.operands[1]), kernel().warp_size - 1);
  }

  // The barriers themselves order no memory.
  std::string barrier(const std::string& scope, std::string_view builtin) {
    return helper("sync_" + scope, "",
                  text(R"(void sync_{0}() {{
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "{0}");
  __builtin_amdgcn_{1}();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{0}");
}})",
                       scope, builtin)) +
           "()";
  }

  std::string intrinsic(const ir::Op& op) override {
    switch (op.code) {
      case OpCode::thread_index: return "(int)__builtin_amdgcn_workitem_id_x()";
      case OpCode::block_index: return text("(int)__builtin_amdgcn_workgroup_id_{}()", "xyz"[op.number]);
      case OpCode::atomic: return atomic(op, kernel().type(op.operands[1]).dtype);
      case OpCode::shuffle: return shuffle(op);
      case OpCode::fence: return R"(__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"))";
      case OpCode::sync_warp: return barrier("wavefront", "wave_barrier");
      case OpCode::barrier: return barrier("workgroup", "s_barrier");
      case OpCode::print: throw compile_error(op.where, "a kernel for HIP cannot print; run it on the simulator");
      default: return ClangPrinter::intrinsic(op);
    }
  }

  // The compiler keeps the distances that the hardware needs between its own instructions, and not to or from assembly.
  // The longest is from an MFMA to a use of its accumulator.
  [[nodiscard]] std::pair<std::string, std::string> waits() const {
    if (kernel().warp_size == 32) return {"s_waitcnt_depctr 0xfff\n", "\ns_waitcnt_depctr 0xfff"};
    const bool has_products = passes::has(
        kernel().body, [&](const ir::Op& op) { return op.code == OpCode::call && kernel().callee(op).whole_warp; });
    return {has_products ? "s_nop 7\ns_nop 7\ns_nop 2\n" : "s_nop 1\n", "\ns_nop 1"};
  }

  // A place in shared memory is its 32-bit address there.
  std::string assembly(const ir::Instruction& instruction) override {
    if (instruction.forms[0].is_expression) return ClangPrinter::assembly(instruction);
    ir::Instruction padded = instruction;
    const auto [before, after] = waits();
    padded.forms[0].pieces.front().text.insert(0, before);
    padded.forms[0].pieces.back().text += after;
    return form_assembly(padded, "%{}|",
                         [](Type type, const std::string& value) {
                           return std::pair("v", type.space == ir::Space::shared
                                                     ? "(__attribute__((address_space(3))) void*)" + value
                                                     : value);
                         },
                         {"vcc", "scc"});
  }
};

}  // namespace

std::string hip_source(const ir::Kernel& kernel, const std::string& symbol) { return HipPrinter(kernel).print(symbol); }

}  // namespace bitlathe::codegen
