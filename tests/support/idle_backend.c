/* A Triton backend that answers every request with nothing. Its models load in a millisecond, so a test can put
 * hundreds of configs before the real server. */
#include <stddef.h>

void *TRITONBACKEND_ResponseNew(void **response, void *request);
void *TRITONBACKEND_ResponseSend(void *response, unsigned flags, void *error);
void *TRITONBACKEND_RequestRelease(void *request, unsigned flags);
enum { FINAL = 1, RELEASE_ALL = 1 };

void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, unsigned count) {
    for (unsigned index = 0; index < count; index++) {
        void *response;
        if (!TRITONBACKEND_ResponseNew(&response, requests[index])) TRITONBACKEND_ResponseSend(response, FINAL, NULL);
        TRITONBACKEND_RequestRelease(requests[index], RELEASE_ALL);
    }
    return NULL;
}
