// IR -> IR. Each pass has a file of its own; `lower` runs them in order.
#pragma once

#include "compiler/ir/ir.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe::passes {

// Makes a kernel ready for the target's code generator, or for the simulator.
void lower(ir::Kernel& kernel, const Target& target);

// ---- For kernels with operations on tiles

// A fragment that a run-time branch or loop hands to a name is copied. Refuses the changes in place that would show it.
void check_aliases(ir::Kernel& kernel, const Target& target);

// Refuses what cannot be done in parallel, and notes the shared tiles whose addresses the kernel itself counts on.
void check_tiles(ir::Kernel& kernel, const Target& target);

// A store, an atomic operation or a print that is the same in every thread is the block's, and one thread does it.
void share_statements(ir::Kernel& kernel, const Target& target);

// Tells each copy how many elements of its tensor are sure to be aligned neighbours.
void find_alignments(ir::Kernel& kernel, const Target& target);

// On a CPU, neighbouring operations on rows of one shape go through them together, a few vectors at a time.
void fuse_strips(ir::Kernel& kernel, const Target& target);

// Gives each fragment and operation a spread, each product a method, and each shared tile a swizzle.
void infer_layouts(ir::Kernel& kernel, const Target& target);

// Chooses the copies that run ahead of their loop, and which of those a warp of their own starts.
void plan_pipelines(ir::Kernel& kernel, const Target& target);

// Tiles that are never in use together get one place. Those places come first in the body.
void reuse_memory(ir::Kernel& kernel, const Target& target);

// Puts a barrier between an operation on tiles and any other access that it could race with.
void place_barriers(ir::Kernel& kernel, const Target& target);

// Leaves only what each thread does.
void lower_tiles(ir::Kernel& kernel, const Target& target);

// ---- For all kernels

// Notes which tensors the kernel reads, which it writes, and which it touches before its predecessor has ended.
void find_accesses(ir::Kernel& kernel, const Target& target);

// Leaves each instruction with the one native form that the target has, or puts its portable body in its place.
void select_instructions(ir::Kernel& kernel, const Target& target);

// Takes apart the vector operations that the target can only do lane by lane.
void split_vectors(ir::Kernel& kernel, const Target& target);

// Computes each pure value once. Kernels lean on this: they call small functions freely and share nothing by hand.
void merge_common_values(ir::Kernel& kernel, const Target& target);

// In a pipeline's main loop, the part of a shared address that never changes is computed once, ahead of it. NVRTC would
// compute it at each turn to save registers, which takes a quarter of a GEMV's instructions.
void hoist_addresses(ir::Kernel& kernel, const Target& target);

void remove_dead_code(ir::Kernel& kernel, const Target& target);

// Moves shared tiles to the top of the body, where they lie in order, and checks that memory suffices.
void plan_memory(ir::Kernel& kernel, const Target& target);

// The hardware swizzles by address, so a swizzled tile starts at a multiple of this.
inline constexpr std::int64_t swizzle_period = 1024;

// The bytes from one stage of a tile to the next.
std::int64_t stage_size(const ir::Kernel& kernel, ir::Value tile);

// The bytes that a shared tile takes, with the padding that aligns the next one.
std::int64_t footprint(const ir::Kernel& kernel, const ir::Op& allocation);

}  // namespace bitlathe::passes
