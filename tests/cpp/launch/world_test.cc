// What each launcher's variables mean. tests/python/test_launchers.py runs the launchers themselves.
#include "launch/world.h"

#include <unistd.h>

#include <iterator>
#include <sstream>
#include <utility>

#include "base/network.h"
#include "launch/slurm.h"
#include "support/files.h"

namespace shardfit {
namespace {

using test::refusal;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

// Calls `read` with only these variables, given as "A=1 B=2". Of a repeated one, the first counts.
template <class Read>
auto under(const std::string& variables, Read read) {
  std::istringstream stream(variables);
  std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  struct Restore {
    char** outer;
    ~Restore() { environ = outer; }
  } const restore{std::exchange(environ, pointers.data())};
  return read();
}

std::string place(const std::string& variables) {
  const std::optional<World> world = under(variables, world_from_environment);
  if (!world) return "alone";
  std::ostringstream text;
  text << world->rank << '/' << world->size << " local " << world->local_rank << '/' << world->local_size << " node "
       << (world->node_known ? std::to_string(world->node) : "?") << " at " << world->address;
  return text.str();
}

int port(const std::string& variables) { return under(variables, world_from_environment).value_or(World{}).port; }

const std::string kTorch = " RANK=5 WORLD_SIZE=7 LOCAL_RANK=1 MASTER_ADDR=first MASTER_PORT=7";
const std::string kMpi =
    " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
const std::string kHydra = " PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const std::string kKubeflow =
    " PET_NNODES=3 PET_NODE_RANK=2 PET_NPROC_PER_NODE=4 PET_MASTER_ADDR=first PET_MASTER_PORT=7";
const std::string kBatch =
    " SLURM_JOB_ID=81 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_TASKS_PER_NODE=4(x2),3";
const std::string kStep = kBatch + " SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[07-08,11]";

TEST(World, EachLauncherPlacesItsRanks) {
  EXPECT_EQ(place("LOCAL_WORLD_SIZE=3 GROUP_RANK=1" + kTorch), "5/7 local 1/3 node 1 at first");
  EXPECT_EQ(place("LOCAL_SIZE=2 CROSS_RANK=1" + kTorch), "5/7 local 1/2 node 1 at first");
  EXPECT_EQ(place("LOCAL_SIZE=2" + kTorch), "5/7 local 1/2 node ? at first");
  EXPECT_EQ(place("MASTER_ADDR=first" + kMpi), "3/4 local 1/2 node ? at first");
  EXPECT_EQ(place("OMPI_COMM_WORLD_LOCAL_SIZE=4" + kMpi), "3/4 local 1/4 node 0 at 127.0.0.1");
  EXPECT_EQ(place(kStep), "9/11 local 1/3 node 2 at gpu07");
  EXPECT_EQ(place("MASTER_ADDR=first" + kStep), "9/11 local 1/3 node 2 at first");
  EXPECT_EQ(place("SLURM_STEP_NUM_TASKS=10 SLURM_STEP_TASKS_PER_NODE=10" + kStep),
            "9/10 local 1/10 node 0 at 127.0.0.1");
}

TEST(World, EveryFamilyOfMpiPlacesItsRanks) {
  for (const std::string& variables :
       {kHydra, std::string(" PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2"),
        std::string(
            " MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2"),
        std::string(
            " JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2")}) {
    EXPECT_EQ(place("MASTER_ADDR=first" + variables), "3/4 local 1/2 node ? at first") << variables;
  }
  EXPECT_EQ(place("MPI_LOCALNRANKS=4" + kHydra), "3/4 local 1/4 node 0 at 127.0.0.1");
  EXPECT_EQ(place("PMI_RANK=3 PMI_SIZE=4 MASTER_ADDR=localhost"), "3/4 local 3/4 node 0 at 127.0.0.1");
}

TEST(World, OnlyRanksOnSeveralMachinesListenBeyondLoopback) {
  const auto one_machine = [](const std::string& variables) {
    const std::optional<World> world = under(variables, world_from_environment);
    return world ? world->one_machine : under(variables, nodes_from_environment).one_machine;
  };
  for (const std::string& variables :
       {std::string(), "LOCAL_WORLD_SIZE=7" + kTorch, "MASTER_ADDR=localhost" + kTorch,
        "MASTER_ADDR=first MPI_LOCALNRANKS=4" + kHydra, "MASTER_ADDR=127.0.0.1" + kKubeflow,
        "MASTER_ADDR=first SLURM_STEP_TASKS_PER_NODE=11" + kStep}) {
    EXPECT_TRUE(one_machine(variables)) << variables;
  }
  for (const std::string& variables : {kTorch, "LOCAL_SIZE=2" + kTorch, "MASTER_ADDR=first" + kHydra, kStep, kKubeflow,
                                       "MASTER_ADDR=127.0.1.1" + kKubeflow}) {
    EXPECT_FALSE(one_machine(variables)) << variables;
  }
}

TEST(World, TheInnermostLauncherWins) {
  EXPECT_THAT(place(kKubeflow + kTorch), HasSubstr("5/7"));
  EXPECT_THAT(place("MASTER_ADDR=first" + kStep + kHydra), HasSubstr("3/4"));
  EXPECT_EQ(place("PMI_RANK=9 PMI_SIZE=11 PMIX_RANK=9" + kStep), place(kStep));
  EXPECT_THAT(place(kStep + kMpi + kTorch), HasSubstr("5/7"));
  EXPECT_THAT(place("MASTER_ADDR=first" + kStep + kMpi), HasSubstr("3/4"));
}

TEST(World, ScriptsShellsAndOneTaskForEachNodeStartTheirOwnRanks) {
  for (const std::string& variables :
       {std::string(), kBatch, "SLURM_STEP_NUM_TASKS=1" + kStep, "SLURM_STEP_ID=4294967290" + kStep,
        "SLURM_PTY_PORT=1" + kStep, "OMPI_COMM_WORLD_SIZE=1" + kMpi, "NNODES=11 NODE_RANK=9" + kStep,
        "NNODES=4 NODE_RANK=3" + kMpi, "RANK=2 WORLD_SIZE=12" + kKubeflow, std::string("PMIX_RANK=0"),
        std::string("PMI_RANK=0"), std::string("RANK=1 WORLD_SIZE=2 NODE_RANK=1 NNODES=2")}) {
    EXPECT_EQ(place(variables), "alone") << variables;
  }
}

TEST(World, TheRanksOfAJobAgreeOnAPortThatTheNextJobDoesNotUse) {
  EXPECT_EQ(port(kStep), port("SLURM_PROCID=8 SLURM_LOCALID=0" + kStep));
  EXPECT_NE(port(kStep), port("SLURM_JOB_ID=82" + kStep));
  EXPECT_NE(port(kStep), port("SLURM_STEP_ID=1" + kStep));
  EXPECT_EQ(port("MASTER_PORT=7" + kStep), 7);
}

TEST(World, ABadVariableIsNamed) {
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"RANK=0 WORLD_SIZE=2", "LOCAL_RANK is not set"},
      {"RANK=7" + kTorch, R"(RANK is "7")"},
      {kMpi, "-x MASTER_ADDR"},
      {"SLURM_LOCALID=3" + kStep, "SLURM_LOCALID is"},
      {"SLURM_NODEID=3" + kStep, "SLURM_NODEID is"},
      {"SLURM_TASKS_PER_NODE=4(x2)" + kStep, "adds up to 11 tasks"},
      {"SLURM_STEP_NODELIST=gpu[" + kStep, "Set MASTER_ADDR"},
      {kHydra, "PMI_RANK is set for ranks on several hosts, but MASTER_ADDR"},
      {"PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=first", "PMI_LOCAL_SIZE is not set"},
      {"PMI_RANK=1", "PMI_RANK says that this process is one of several"},
      {"PMIX_RANK=1", "PMIX_RANK says that this process is one of several"},
      {"PET_NNODES=1:4", R"(PET_NNODES is "1:4")"},
      {"PET_NNODES=2 PET_RDZV_ENDPOINT=first", "PET_NNODES asks for several nodes, but NODE_RANK"},
      {"NNODES=1:4", R"(NNODES is "1:4")"},
      {"NNODES=2 MASTER_ADDR=first", "NODE_RANK is not set"},
      {"NNODES=2 NODE_RANK=2", "from 0 to 1"},
      {"NNODES=2 NODE_RANK=1", "MASTER_ADDR is not set"},
      {"NNODES=2 NODE_RANK=1 MASTER_ADDR=first MASTER_PORT=65536", "MASTER_PORT is"}};
  for (const auto& [variables, message] : cases) {
    EXPECT_THAT(refusal([&text = variables] { place(text), under(text, nodes_from_environment); }), HasSubstr(message));
  }
}

TEST(Nodes, ComeFromTheirVariablesOrFromHostNames) {
  EXPECT_THAT(under("NODE_RANK=3", nodes_from_environment), FieldsAre(1, 0, "", 0, true));
  EXPECT_THAT(under("PET_NNODES=3:3" + kKubeflow, nodes_from_environment), FieldsAre(3, 2, "first", 7, false));
  EXPECT_THAT(under("NNODES=3 NODE_RANK=2 MASTER_ADDR=first", nodes_from_environment),
              FieldsAre(3, 2, "first", 29500, false));
  EXPECT_THAT(nodes_by_host({"b", "a", "b", "c", "a"}), ElementsAre(0, 1, 0, 2, 1));
  EXPECT_TRUE(is_loopback(local_address_toward("127.0.0.1")));
}

TEST(Slurm, ListsAreExpandedOrRefused) {
  EXPECT_EQ(first_slurm_host("a-1.x,b[1-2]"), "a-1.x");
  EXPECT_EQ(first_slurm_host("r[1,4]n[03-04]-ib,z"), "r1n03-ib");
  for (const char* list : {"", ",a", "a[", "a[]", "a[1", "a[1x]", "a]"})
    EXPECT_EQ(first_slurm_host(list), std::nullopt) << list;
  EXPECT_EQ(slurm_tasks_per_node("1,2(x3),1", 8), (std::vector{1, 2, 2, 2, 1}));
  for (const char* list : {"", "3", "4,0", "2(x", "2(x)", "(x2)", "2(x2", "1(x99999999999)", "-2(x-2)"}) {
    EXPECT_EQ(slurm_tasks_per_node(list, 4), std::nullopt) << list;
  }
}

}  // namespace
}  // namespace shardfit
