// IR -> IR. Each pass has a file of its own; `lower` runs them in order.
#pragma once

#include "ir/ir.hpp"
#include "ir/target.hpp"

namespace bitlathe::passes {

// Makes a kernel ready for the target's code generator, or for the simulator.
void lower(ir::Kernel& kernel, const Target& target);

// Notes which tensors the kernel reads, which it writes, and which it touches before its predecessor has ended.
void find_accesses(ir::Kernel& kernel, const Target& target);

// Leaves each instruction with the one native form that the target has, or puts its portable body in its place.
void select_instructions(ir::Kernel& kernel, const Target& target);

// Takes apart the vector operations that the target can only do lane by lane.
void split_vectors(ir::Kernel& kernel, const Target& target);

// Computes each pure value once. Kernels lean on this: they call small functions freely and share nothing by hand.
void merge_common_values(ir::Kernel& kernel, const Target& target);

void remove_dead_code(ir::Kernel& kernel, const Target& target);

// Moves shared tiles to the top of the body, where they lie in order, and checks that memory suffices.
void plan_memory(ir::Kernel& kernel, const Target& target);

// The bytes that a shared tile takes, with the padding that aligns the next one.
std::int64_t footprint(const ir::Kernel& kernel, const ir::Op& allocation);

}  // namespace bitlathe::passes
