//! Functions for the sensors and features that a simulated card lacks.
//!
//! They are exported because tools print "N/A" for a function that answers "not supported",
//! but an error for one that is missing.

use crate::error::Error;

exports! {
    fn nvmlDeviceGetAccountingBufferSize | nvmlDeviceGetAccountingMode
        | nvmlDeviceGetApplicationsClock | nvmlDeviceGetArchitecture | nvmlDeviceGetAutoBoostedClocksEnabled
        | nvmlDeviceGetBAR1MemoryInfo | nvmlDeviceGetBoardId | nvmlDeviceGetBoardPartNumber
        | nvmlDeviceGetBrand | nvmlDeviceGetBridgeChipInfo | nvmlDeviceGetClock | nvmlDeviceGetClockInfo
        | nvmlDeviceGetConfComputeProtectedMemoryUsage | nvmlDeviceGetCurrPcieLinkGeneration
        | nvmlDeviceGetCurrPcieLinkWidth | nvmlDeviceGetDecoderUtilization
        | nvmlDeviceGetDefaultApplicationsClock | nvmlDeviceGetDisplayActive | nvmlDeviceGetDisplayMode
        | nvmlDeviceGetDriverModel | nvmlDeviceGetEccMode | nvmlDeviceGetEncoderStats
        | nvmlDeviceGetEncoderUtilization | nvmlDeviceGetEnforcedPowerLimit | nvmlDeviceGetFBCStats
        | nvmlDeviceGetFanSpeed | nvmlDeviceGetPowerManagementLimit | nvmlDeviceGetTotalEccErrors
        | nvmlDeviceGetFieldValues | nvmlDeviceGetGpuFabricInfo | nvmlDeviceGetGpuMaxPcieLinkGeneration
        | nvmlDeviceGetGpuOperationMode | nvmlDeviceGetGridLicensableFeatures_v4
        | nvmlDeviceGetGspFirmwareVersion | nvmlDeviceGetHostVgpuMode | nvmlDeviceGetInforomImageVersion
        | nvmlDeviceGetInforomVersion | nvmlDeviceGetJpgUtilization | nvmlDeviceGetLastBBXFlushTime
        | nvmlDeviceGetMaxClockInfo | nvmlDeviceGetMaxPcieLinkGeneration
        | nvmlDeviceGetMaxPcieLinkWidth | nvmlDeviceGetMemoryErrorCounter
        | nvmlDeviceGetModuleId | nvmlDeviceGetMultiGpuBoard | nvmlDeviceGetOfaUtilization
        | nvmlDeviceGetPcieReplayCounter | nvmlDeviceGetPcieThroughput | nvmlDeviceGetPerformanceState
        | nvmlDeviceGetPersistenceMode | nvmlDeviceGetPowerState
        | nvmlDeviceGetRemappedRows | nvmlDeviceGetRetiredPages | nvmlDeviceGetRetiredPagesPendingStatus
        | nvmlDeviceGetSerial | nvmlDeviceGetSupportedClocksThrottleReasons
        | nvmlDeviceGetSupportedMemoryClocks | nvmlDeviceGetTemperatureThreshold
        | nvmlDeviceGetVbiosVersion | nvmlDeviceGetVirtualizationMode | nvmlDeviceValidateInforom () {
        Err(Error::NotSupported)
    }
}
