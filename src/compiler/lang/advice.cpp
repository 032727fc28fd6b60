// What to write in place of the names that Triton, TileLang and NumPy have.
#include <algorithm>
#include <array>

#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

struct Equivalent {
  std::string_view theirs;  // with a space on each side of each name
  std::string_view ours;
};

constexpr auto equivalents = std::to_array<Equivalent>({
    {" maximum ", "the builtin max(a, b)"},
    {" minimum ", "the builtin min(a, b)"},
    {" abs ", "the builtin abs(x)"},
    {" clamp clip ", "min(max(x, lowest), highest)"},
    {" arange ", "T.indices(n)[0]"},
    {" to astype ", "T.cast(x, dtype)"},
    {" dot matmul ", "T.gemm(a, b, sums)"},
    {" trans T permute ", "T.transpose(x)"},
    {" program_id Kernel ", "`with T.grid(...) as block`"},
    {" constexpr ", "T.const"},
    {" static_range ", "T.unroll(n)"},
    {" range serial ", "the builtin range, or T.pipelined"},
    {" static_assert device_assert ", "`assert`"},
    {" static_print device_print ", "the builtin print"},
    {" broadcast_to ", "T.broadcast(x, shape)"},
    {" expand_dims unsqueeze squeeze ravel flatten reshape ", "T.reshape(x, shape)"},
    {" zeros_like ", "T.zeros(x.shape, x.dtype)"},
    {" associative_scan ", "T.scan(x, combine, axis)"},
    {" sort ", "T.topk(x, k)"},
    {" rand ", "T.random_uniform(seed, counter)"},
    {" randn ", "T.random_normal(seed, counter)"},
    {" randint ", "T.random_bits(seed, counter)"},
    {" atomic_xchg ", "T.atomic_exchange(place, value)"},
    {" debug_barrier ", "T.barrier()"},
    {" make_block_ptr ", "a window, as in T.read(x[row, column], shape)"},
    {" pow ", "x ** y"},
    {" sum ", "T.sum(x, axis)"},
    {" max ", "T.max(x, axis)"},
    {" min ", "T.min(x, axis)"},
    {" argmax ", "T.argmax(x, axis)"},
    {" argmin ", "T.argmin(x, axis)"},
    {" other ", "fill="},
    {" keep_dims keepdims ", "none, as a reduced axis is always kept"},
    {" allow_tf32 input_precision ", "tf32=True"},
    {" float8e4nv ", "T.e4m3"},
    {" float8e5 ", "T.e5m2"},
    {" int1 ", "T.bool"},
    {" alloc_shared ", "T.shared(shape, dtype)"},
    {" alloc_fragment ", "T.fragment(shape, dtype)"},
    {" Parallel ", "T.parallel"},
    {" Pipelined ", "T.pipelined"},
    {" ceildiv ", "T.cdiv(a, b)"},
});

}  // namespace

std::string advice_for(std::string_view missing_name) {
  const std::string word = text(" {} ", missing_name);
  const auto* found = std::ranges::find_if(
      equivalents, [&](const Equivalent& each) { return each.theirs.find(word) != std::string_view::npos; });
  return found == equivalents.end() ? "" : text("; use {}", found->ours);
}

}  // namespace bitlathe::lang
