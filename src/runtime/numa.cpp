#include "runtime/numa.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

namespace bitlathe {

void run_near(const std::string& card) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t chosen{};
  std::ifstream list(card + "/local_cpulist");  // "0-15,32-47"
  for (int first = 0; list >> first; list.get()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int processor = first; processor <= last; ++processor) {
      if (CPU_ISSET(processor, &allowed)) CPU_SET(processor, &chosen);
    }
  }
  if (CPU_COUNT(&chosen) > 0) sched_setaffinity(0, sizeof chosen, &chosen);
}

MemoryNear::MemoryNear(const std::string& card) {
  int node = -1;
  int policy = MPOL_DEFAULT;
  if (!(std::ifstream(card + "/numa_node") >> node) || node < 0 || node >= 64) return;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT) return;
  const unsigned long nodes = 1UL << node;
  is_set_ = syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, 65) == 0;  // it reads one bit fewer than it is told
}

MemoryNear::~MemoryNear() {
  if (is_set_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

}  // namespace bitlathe
