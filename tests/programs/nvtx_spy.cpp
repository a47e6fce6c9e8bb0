// Takes the place of Nsight, and prints the ranges that it is given.
#include <cstdio>

#include <nvtx3/nvToolsExt.h>

namespace {

int print_range(const char* name) { return std::fprintf(stderr, "range: %s\n", name); }

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(print_range);
  return 1;
}
