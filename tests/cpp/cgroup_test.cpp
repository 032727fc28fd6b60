#include "runtime/backends/cpu/cgroup.hpp"

#include <gtest/gtest.h>

#include <map>

#include "base/support/files.hpp"

namespace bitlathe::cpu {
namespace {

using Files = std::map<std::string, std::string>;

auto read_from(const Files& files, auto read) {
  const TemporaryFolder root;
  for (const auto& [name, content] : files) {
    create_directories((root.path() / name).parent_path());
    write_file_atomically(root.path() / name, content);
  }
  return read(root.path());
}

std::optional<int> limit_with(const Files& files) { return read_from(files, cgroup_limit); }

TEST(Cgroup, MemoryIsWhatTheHostOrAGroupHasLeft) {
  Files files{{"proc/meminfo", "MemFree: 1 kB\nMemAvailable: 8 kB\n"},
              {"proc/self/cgroup", "0::/a/b\n"},
              {"sys/fs/cgroup/a/b/memory.max", "max\n"}};
  EXPECT_EQ(read_from(files, available_memory), 8192);
  files["sys/fs/cgroup/a/memory.max"] = "5000\n";
  files["sys/fs/cgroup/a/memory.stat"] = "anon 1000\nfile 3000\n";
  EXPECT_EQ(read_from(files, available_memory), 4000);
}

TEST(Cgroup, TheLeastOfTheProcessAndItsAncestorsCounts) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/a/b/c\n"},
                        {"sys/fs/cgroup/a/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/a/b/cpu.max", "800000 100000\n"},
                        {"sys/fs/cgroup/a/b/c/cpu.max", "max 100000\n"},
                        {"sys/fs/cgroup/other/cpu.max", "100000 100000\n"}}),
            3);
}

TEST(Cgroup, VersionOneHasAHierarchyForEachController) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n"},
                        {"sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n"},
                        {"sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n"},
                        {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000\n"},
                        {"sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n"}}),
            2);
}

TEST(Cgroup, AContainerSeesItsOwnGroupAsTheRoot) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/docker/id\n"}, {"sys/fs/cgroup/cpu.max", "400000 100000\n"}}), 4);
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}), std::nullopt);
}

}  // namespace
}  // namespace bitlathe::cpu
