// Stands in for the CUDA driver, its runtime, and those calls of cuDNN that need a device. It describes an H100, and
// records a launch instead of running it. All else is found in the real cuDNN, which this is linked against.
#include <dlfcn.h>
#include <string.h>

#define ANSWER(name, type, answer) int name(type* out) { *out = answer; return 0; }
#define ACCEPT(name) int name() { return 0; }

int major = 9;  // of the compute capability. A test may set it

int cuDeviceGetAttribute(int* value, int which) {
  switch (which) {
    case 16: *value = 132; break;        // SMs
    case 38: *value = 50 << 20; break;   // L2
    case 75: *value = major; break;
    case 81: *value = 228 << 10; break;  // the shared memory of an SM
    case 97: *value = 227 << 10; break;  // and of a block
    default: *value = 0;
  }
  return 0;
}

int cudaDeviceGetAttribute(int* value, int which) { return cuDeviceGetAttribute(value, which); }
int cudaGetDeviceProperties(int* words) { words[90] = major, words[91] = 0; return 0; }  // major and minor
int cuDeviceGetName(char* name) { strcpy(name, "H100"); return 0; }
int cuStreamGetCtx(void* stream, long* context) { *context = 1; return 0; }
int cudaStreamIsCapturing(void* stream, int* status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status) { *status = 0; return 0; }
ANSWER(cudaGetDevice, int, 0)
ANSWER(cudaRuntimeGetVersion, int, 13000)
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cuDeviceGetCount, int, 1)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuDeviceTotalMem, long, 80L << 30)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuCtxGetCurrent, long, 1)
ANSWER(cuDevicePrimaryCtxRetain, long, 1)
ACCEPT(cuInit) ACCEPT(cuGetErrorName) ACCEPT(cuGetErrorString) ACCEPT(cuThreadExchangeStreamCaptureMode)
ACCEPT(cuCtxPushCurrent) ACCEPT(cuCtxPopCurrent) ACCEPT(cuCtxSetCurrent) ACCEPT(cuCtxGetLimit)
ACCEPT(cuLinkCreate) ACCEPT(cuLinkAddData) ACCEPT(cuLinkComplete) ACCEPT(cuLinkDestroy)
ACCEPT(cuLibraryLoadData) ACCEPT(cuLibraryLoadFromFile) ACCEPT(cuLibraryGetKernel) ACCEPT(cuLibraryUnload)
ACCEPT(cuKernelSetAttribute) ACCEPT(cuKernelGetAttribute) ACCEPT(cuKernelGetFunction) ACCEPT(cuFuncSetAttribute)
ACCEPT(cuModuleLoadData) ACCEPT(cuModuleUnload) ACCEPT(cuModuleGetFunction) ACCEPT(cuOccupancyMaxPotentialClusterSize)
ACCEPT(cuLaunchKernel) ACCEPT(cuLaunchKernelEx) ACCEPT(cuLaunchCooperativeKernel)
ACCEPT(cudaMemcpyAsync) ACCEPT(cudaMemsetAsync) ACCEPT(cudaThreadExchangeStreamCaptureMode)

static int unsupported() { return 801; }

int cuGetProcAddress_v2(const char* name, void** function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: unsupported;
  return 0;
}

// What the tests set and read.
int create_status, execute_status;
long stream, pointer_count, uids[32], pointers[32], workspace;

// A null handle makes cuDNN plan from the graph's device properties.
int cudnnCreate(void** handle) { *handle = 0; return create_status; }
int cudnnSetStream(void* handle, long given) { stream = given; return 0; }
int cudnnGetStream(void* handle, long* out) { *out = stream; return 0; }

#define REAL(name) ((int (*)())dlsym(dlopen("libcudnn.so.9", RTLD_NOW), #name))
enum { PLAN = 5, PLAN_WORKSPACE_SIZE = 402, UNIQUE_IDS = 1000, DATA_POINTERS = 1001, WORKSPACE = 1003 };
static void* newest_plan;

int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  const int status = REAL(cudnnBackendCreateDescriptor)(type, descriptor);
  if (type == PLAN) newest_plan = *descriptor;
  return status;
}

// Finishing a plan compiles and loads its kernels, which takes a real driver.
int cudnnBackendFinalize(void* descriptor) {
  if (descriptor != newest_plan) return REAL(cudnnBackendFinalize)(descriptor);
  newest_plan = 0;
  return 0;
}

int cudnnBackendGetAttribute(void* descriptor, int name, int type, long room, long* count, void* values) {
  if (name != PLAN_WORKSPACE_SIZE) return REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
  *(long*)values = 256;
  return 0;
}

int cudnnBackendSetAttribute(void* descriptor, int name, int type, long count, const long* values) {
  if (name == UNIQUE_IDS) memcpy(uids, values, 8 * count);
  if (name == DATA_POINTERS) memcpy(pointers, values, 8 * (pointer_count = count));
  if (name == WORKSPACE) workspace = *values;
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

int cudnnBackendExecute() { return execute_status; }
