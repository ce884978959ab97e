// Preloaded, this makes the CUDA runtime describe a GB10. That is enough to list tactics.

enum { kProcessors = 16, kMajor = 75, kMinor = 76 };

int cudaGetDevice(int* device) {
  *device = 0;
  return 0;
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kMajor ? 12 : attribute == kMinor ? 1 : attribute == kProcessors ? 48 : 0;
  return 0;
}
