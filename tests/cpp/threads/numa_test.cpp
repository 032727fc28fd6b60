#include "runtime/numa.hpp"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "base/support/files.hpp"
#include "base/support/text.hpp"

namespace bitlathe {
namespace {

int processors_near(const std::string& list) {
  const TemporaryFolder card;
  write_file_atomically(card.path() / "local_cpulist", list);
  cpu_set_t allowed{};
  std::thread([&] {
    run_near(card.path());
    sched_getaffinity(0, sizeof allowed, &allowed);
  }).join();
  return CPU_COUNT(&allowed);
}

int memory_policy() {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  return policy;
}

TEST(Numa, AThreadKeepsTheProcessorsOfItsCard) {
  const int all = processors_near("");
  EXPECT_EQ(processors_near(text("{0}-{0},1022-1023\n", sched_getcpu())), 1);
  EXPECT_EQ(processors_near("0-1023\n"), all);
  EXPECT_EQ(processors_near("1023\n"), all);
}

TEST(Numa, PagesComeFromTheCardsNodeForAWhile) {
  if (memory_policy() != MPOL_DEFAULT) GTEST_SKIP() << "this process has a memory policy, or may not ask for it";
  const TemporaryFolder card;
  for (const auto& [node, policy] : {std::pair("0\n", MPOL_PREFERRED), {"-1\n", MPOL_DEFAULT}}) {
    EXPECT_EQ(memory_policy(), MPOL_DEFAULT);
    write_file_atomically(card.path() / "numa_node", node);
    const MemoryNear near(card.path());
    EXPECT_EQ(memory_policy(), policy);
  }
}

}  // namespace
}  // namespace bitlathe
